"""A trainer on two ranks, and two rollout processes that are no part of its job.

The rollouts sample from a tiny language model in bf16, and the trainer rewards even tokens. Weights
go one way through a `WeightChannel`, and samples come back through its store.
"""

import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import transformers

import isoshard

TRAINERS, ROLLOUTS, STEPS, GROUP, TEMPERATURE, END = 2, 2, 8, 16, 0.9, 1
CONFIG = transformers.LlamaConfig(
    vocab_size=16, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)


def connect(path, rank):
    """Both jobs take the same accelerators, so weights go through the host."""
    store, counts = dist.FileStore(path, -1), {"trainers": TRAINERS, "rollouts": ROLLOUTS}
    return store, isoshard.WeightChannel(store, rank, **counts, device="cpu")


def rollout(path):
    device, rank = isoshard.init(), TRAINERS + dist.get_rank()
    store, channel = connect(path, rank)
    torch.manual_seed(rank)
    model = transformers.LlamaForCausalLM(CONFIG).to(device, torch.bfloat16)
    prompts = torch.zeros(GROUP, 1, dtype=torch.int64, device=device)
    options = {"temperature": TEMPERATURE, "eos_token_id": END, "pad_token_id": END}
    options["attention_mask"] = torch.ones_like(prompts)
    for step in range(STEPS):
        channel.receive(model.state_dict())
        rows = model.generate(prompts, do_sample=True, max_new_tokens=6, **options).tolist()
        samples = [row[: row.index(END) + 1] if END in row else row for row in rows]
        store.set(f"samples/{step}/{rank}", json.dumps(samples))


def trainer(path):
    device, rank = isoshard.init(), dist.get_rank()
    store, channel = connect(path, rank)
    torch.manual_seed(0)
    with torch.device("meta" if rank else "cpu"):
        policy = transformers.LlamaForCausalLM(CONFIG)
    isoshard.shard(policy)
    optimizer, history = torch.optim.AdamW(policy.parameters(), lr=0.01), []
    for step in range(STEPS):
        isoshard.to_host(policy, optimizer)  # the rollouts may use all of the device
        isoshard.stream_weights(policy, to=channel)
        keys = [f"samples/{step}/{TRAINERS + index}" for index in range(ROLLOUTS)]
        samples = [sample for key in keys for sample in json.loads(store.get(key))]
        isoshard.to_device(policy, optimizer)
        rewards = torch.tensor([sum(token % 2 == 0 for token in s[1:]) / 6 for s in samples])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        with isoshard.microbatches(policy, isoshard.pack(map(len, samples), 64)) as share:
            for batch in share:
                loss = loss_of(policy, [samples[i] for i in batch], advantages[batch], device)
                (loss / len(samples)).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(rewards.mean().item())
    return f"reward {history[0]:.2f} -> {history[-1]:.2f}"


def loss_of(policy, samples, advantages, device):
    """The samples lie end to end in one row, and their positions keep them apart."""
    rows = [
        (token, position, following, advantage)
        for sample, advantage in zip(samples, advantages.tolist(), strict=True)
        for position, (token, following) in enumerate(itertools.pairwise(sample))
    ]
    tokens, positions, targets, weights = (
        torch.tensor([column], device=device) for column in zip(*rows, strict=True)
    )
    hidden = policy.model(tokens, position_ids=positions, use_cache=False).last_hidden_state
    log_probs, entropy = isoshard.nn.token_log_probs(
        hidden, policy.lm_head, targets, temperature=TEMPERATURE, entropy=True
    )
    return -(weights * log_probs + 0.01 * entropy).sum()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        rollouts = pool.submit(isoshard.spawn, rollout, ROLLOUTS, f"{folder}/store")
        print(isoshard.spawn(trainer, TRAINERS, f"{folder}/store")[0])
        rollouts.result()
