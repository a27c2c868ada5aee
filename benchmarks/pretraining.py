"""Train a small Llama from scratch on a mixture of compressed shards, stopped and resumed.

The run starts from a config file, gets a SIGTERM, and goes on with another rank count. Its weights
and log must be those of an unbroken run on one rank, byte for byte. The text is random words, and
the tokenizer looks each up, so that preparing is cheap.
"""

import argparse
import gzip
import json
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from isoshard.data.formats import zstd

WORDS, LETTERS, WORDS_IN_A_RECORD, SHARDS = 8191, 24, 200, 8
SOURCES = {
    "web": ("zst", partial(zstd.compress, options={zstd.CompressionParameter.window_log: 12}), 7),
    "books": ("gz", partial(gzip.compress, compresslevel=1), 3),
}


def write_inputs(folder, megabytes, steps):
    draw = np.random.default_rng(0)
    words = draw.integers(ord("#"), ord("[") + 1, (WORDS, LETTERS + 1), np.uint8)
    words[:, -1] = ord(" ")
    vocabulary = {word[:-1].tobytes().decode(): index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary | {"<end>": WORDS}, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(" ")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS + 1, num_hidden_layers=2, **sizes)
    config.save_pretrained(folder / "model")
    size, text = megabytes * 1e6 / (SHARDS * len(SOURCES)), 0
    for name, (suffix, compress, _) in SOURCES.items():
        (folder / name).mkdir()
        for number in range(SHARDS):
            with (folder / name / f"{number}.jsonl.{suffix}").open("wb") as file:
                while file.tell() < size:
                    shape = min(int(size) // 5000 + 1, 400), WORDS_IN_A_RECORD
                    records = words[draw.integers(WORDS, size=shape)]
                    lines = b"".join(b'{"text": "%s"}\n' % each.tobytes() for each in records)
                    file.write(compress(lines))
                    text += len(lines)
    options = {
        "model": str(folder / "model"),
        "from-scratch": True,
        "data": [str(folder / name) for name in SOURCES],
        "data-weight": [weight for _, _, weight in SOURCES.values()],
        "data-cache": str(folder / "tokens"),
        "steps": steps,
        "length": 32,
        "batch-size": 3,
        "schedule": "wsd",
        "log-every": steps // 4,
        "device": "cpu",
    }
    (folder / "run.toml").write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in options.items())
    )
    stored = sum(path.stat().st_size for name in SOURCES for path in (folder / name).iterdir())
    print(f"Wrote {stored / 1e6:,.1f} MB of shards, which hold {text / 1e6:,.1f} MB", flush=True)


def command(*arguments, stop=False):
    """Run isoshard, and return its status. With `stop`, it gets a SIGTERM at its second report."""
    start, line = time.perf_counter(), [sys.executable, "-m", "isoshard", *map(str, arguments)]
    reports = 0
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        for said in process.stdout:
            print(f"{time.perf_counter() - start:6.1f} s  {said}", end="", flush=True)
            reports += said.startswith("step")
            if stop and reports == 2:
                process.send_signal(signal.SIGTERM)
                stop = False
    return process.returncode


def trial(folder, megabytes, steps, ranks, run=command):
    """Whether the stop came in time, and whether the two runs wrote the same bytes."""
    write_inputs(folder, megabytes, steps)
    train = "train", "--config", folder / "run.toml", "--out"
    command(*train, folder / "stopped", "--ranks", ranks[0], stop=True)
    stopped = not (folder / "stopped" / "model.safetensors").exists()
    assert run(*train, folder / "stopped", "--ranks", ranks[1], "--resume") == 0
    assert run(*train, folder / "unbroken") == 0
    return stopped, all(
        (folder / "stopped" / name).read_bytes() == (folder / "unbroken" / name).read_bytes()
        for name in ("model.safetensors", "log.jsonl")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000, help="of shards, once compressed")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs=2, default=[2, 3], help="before and after")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stopped, same = trial(Path(folder), options.megabytes, options.steps, options.ranks)
    assert stopped, "The run ended before its SIGTERM. Raise --steps."
    print(f"The resumed run {'has' if same else 'LACKS'} the bytes of the unbroken one.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
