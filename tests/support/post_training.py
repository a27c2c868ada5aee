"""Tiny runs of TRL's trainers."""

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from support.trainers import VOCABULARY

WORDS = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz"][:VOCABULARY]


def words(seed, count):
    picks = torch.randint(2, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[pick]}" for pick in picks)


def dataset(*columns, rows=16):
    records = [
        {name: words(10 * row + at, 2 + (row + at) % 4) for at, name in enumerate(columns)}
        for row in range(rows)
    ]
    return datasets.Dataset.from_list(records)


def tokenizer():
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>"
    )


def saved(model, folder):
    """TRL loads its reference model by the name of the trained one."""
    if dist.get_rank() == 0:
        tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    dist.barrier()
    return str(folder)


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def sft(base, common, rows=16, **extra):
    data = dataset("prompt", "completion", rows=rows)
    return trl.SFTTrainer(base, trl.SFTConfig(**common), None, data, data.take(5), **extra)


def dpo(base, common, rows=16, **extra):
    data, config = dataset("prompt", "chosen", "rejected", rows=rows), trl.DPOConfig(**common)
    return trl.DPOTrainer(base, args=config, train_dataset=data, eval_dataset=data.take(5), **extra)


def grpo(base, common, rows=16, kind=trl.GRPOTrainer, **extra):
    config = trl.GRPOConfig(**common, num_generations=2, max_completion_length=6, beta=0.1)
    data = dataset("prompt", rows=rows)
    return kind(base, reward, config, data, data.take(3), **extra)
