"""Seconds to tokenize one JSON lines file on 2 ranks, beside `datasets.map` with 2 processes.

Each process has one thread, and neither side's start-up counts. `datasets` first converts the file
to Arrow, which is timed apart. The text is the standard library's source. For chats, `map` only
applies the template and tokenizes, and isoshard also finds the answers and packs the sequences.
"""

import argparse
import itertools
import json
import os
import sysconfig
import tempfile
import time
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch.distributed as dist
import transformers

import isoshard

RANKS = 2


def record(text, turns):
    if not turns:
        return {"text": text}
    size, roles = 4000 // (2 * turns), ["user", "assistant"] * turns
    said = (f"{text[start : start + size]}." for start in itertools.count(0, size))
    return {"messages": [{"role": role, "content": next(said)} for role in roles]}


def write_records(path, megabytes, turns):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with path.open("w") as file:
        for source in itertools.cycle(sources):
            text = source.read_text("utf-8")
            for start in range(0, len(text), 4000):
                print(json.dumps(record(text[start : start + 4000], turns)), file=file)
            if file.tell() > megabytes * 1e6:
                return


def ours(path, name):
    """Seconds for the first start and the second, and the number of tokens."""
    tokenizer, seconds = transformers.AutoTokenizer.from_pretrained(name), []
    for _ in range(2):
        dist.barrier()  # The ranks start together.
        start = time.perf_counter()
        corpus = isoshard.Corpus([path], tokenizer, length=2048, cache=path.parent / "tokens")
        seconds.append(time.perf_counter() - start)
    return *seconds, corpus.tokens


def theirs(path, name):
    """Seconds to convert and to map, and the number of tokens with one to end each text."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer, start = transformers.AutoTokenizer.from_pretrained(name), time.perf_counter()
    records = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "arrow"))
    converted = time.perf_counter()

    def encode(rows):
        if "messages" in rows:
            return {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}
        return tokenizer(rows["text"], add_special_tokens=False, return_attention_mask=False)

    mapped = records.map(encode, batched=True, num_proc=RANKS, remove_columns=records.column_names)
    end = time.perf_counter()
    tokens = sum(len(chunk.flatten()) + len(chunk) for chunk in mapped.data["input_ids"].chunks)
    return converted - start, end - converted, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=0, help="answers in a chat, or 0 for text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_records(path := Path(folder, "text.jsonl"), options.megabytes, options.turns)
        results = isoshard.spawn(ours, RANKS, path, options.tokenizer, device="cpu")
        first, second, tokens = map(max, zip(*results, strict=True))
        converting, mapping, their_tokens = theirs(path, options.tokenizer)
    assert options.turns or tokens == their_tokens
    print(f"{options.megabytes:g} MB, {tokens:,} tokens, {os.cpu_count()} cores")
    print(f"isoshard: {first:.1f} s, and {second:.2f} s at the second start")
    print(f"datasets: {mapping:.1f} s to map, after {converting:.1f} s to convert")
    print(f"isoshard takes {first / mapping:.2f} of the time of `map` alone")


if __name__ == "__main__":
    main()
