"""Keeping a whole copy for generation up to date, without gathering the model all at once."""

import torch
from torch import nn

import isoshard


def build():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


device = isoshard.init()
policy = isoshard.shard(build())
rollout = build().to(device).requires_grad_(False)  # stands for an inference engine
optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)

for _ in range(3):
    prompts = torch.randn(4, 8, device=device)
    policy(prompts).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    for name, tensor in isoshard.stream_weights(policy):
        rollout.get_parameter(name).copy_(tensor)

with torch.no_grad():
    print("in step:", torch.equal(rollout(prompts), policy(prompts)))
