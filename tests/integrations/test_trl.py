"""TRL's trainers on isoshard and on torch's FSDP2."""

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from accelerate.utils import enable_fsdp_ram_efficient_loading
from support.trainers import (
    VOCABULARY,
    assert_close,
    engine_of,
    llama,
    on_fsdp2,
    on_isoshard,
    options,
    outcome,
)
from transformers.distributed.fsdp import is_fsdp_enabled

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")

pytestmark = pytest.mark.ranks(2, timeout=300)

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz"][:VOCABULARY]


def words(seed, count):
    picks = torch.randint(2, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[pick]}" for pick in picks)


def dataset(*columns):
    rows = [
        {name: words(10 * row + at, 2 + (row + at) % 4) for at, name in enumerate(columns)}
        for row in range(16)
    ]
    return datasets.Dataset.from_list(rows)


@pytest.fixture
def base(tmp_path, rank):
    if rank == 0:
        splitter = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
        )
        splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>"
        )
        tokenizer.save_pretrained(tmp_path / "base")
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    dist.barrier()
    return str(tmp_path / "base")


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def sft(base, common, **extra):
    data = dataset("prompt", "completion")
    return trl.SFTTrainer(base, trl.SFTConfig(**common), None, data, data.take(4), **extra)


def dpo(base, common, **extra):
    data, config = dataset("prompt", "chosen", "rejected"), trl.DPOConfig(**common)
    return trl.DPOTrainer(base, args=config, train_dataset=data, eval_dataset=data.take(4), **extra)


def grpo(base, common, **extra):
    config = trl.GRPOConfig(**common, num_generations=2, max_completion_length=6, beta=0.1)
    data = dataset("prompt")
    return trl.GRPOTrainer(base, reward, config, data, data.take(2), **extra)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_it_trains_evaluates_saves_and_resumes_as_on_fsdp2(make, lora, base, tmp_path, device):
    def run(name, engine, *, efficient, resume=None):
        if efficient:
            enable_fsdp_ram_efficient_loading()  # as `accelerate launch` does
        common = options(
            tmp_path / name,
            device,
            fsdp=True,
            fsdp_config={"cpu_ram_efficient_loading": efficient},
            optim_args="momentum=0.9",
            eval_strategy="steps",
            eval_steps=3,
            save_strategy="steps",
            save_steps=2,
        )
        adapter = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        transformers.set_seed(0)
        trainer = make(base, common, peft_config=adapter if lora else None)
        assert is_fsdp_enabled() == efficient
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        models = [trainer.model, getattr(trainer, "ref_model", None)]
        assert {engine_of(model) for model in models if model is not None} == {engine}
        return outcome(trainer)

    with on_fsdp2():
        theirs = run("theirs", "torch", efficient=False)
    with on_isoshard():
        assert_close(run("ours", "isoshard", efficient=True), theirs)
    with on_isoshard(stage=2):
        assert_close(run("resumed", "isoshard", efficient=False, resume="ours"), theirs)
