"""LoRA on a Hugging Face model: `torchrun --nproc-per-node 2 examples/lora.py MODEL OUT`."""

import pydoc_data.topics
import sys

import peft
import torch
from transformers import AutoModelForCausalLM

import isoshard

name, out = sys.argv[1:]
device = isoshard.init()
torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
model = isoshard.shard(model, exact=True)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)

# Bytes stand in for your tokenized data.
batch = torch.tensor(list(pydoc_data.topics.topics["assert"].encode()[:128])).view(4, 1, 32)
means = []
for step in range(5):
    losses = []
    with isoshard.microbatches(model, batch.to(device), seed=step) as share:
        for tokens in share:
            loss = model(input_ids=tokens, labels=tokens).loss / len(batch)
            loss.backward()
            losses.append(loss.item())
    optimizer.step()
    optimizer.zero_grad()
    means.append(sum(isoshard.collect(model, losses)))

isoshard.save(out, model, optimizer, trainable_only=True)
print(f"loss {means[0]:.3f} -> {means[-1]:.3f}")
