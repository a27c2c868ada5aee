"""Reinforcement learning in the style of GRPO: sample, score, and learn from the better samples.

A tiny language model is rewarded for even tokens. The result is the same on any number of ranks.
"""

import torch
import transformers

import isoshard

END, GROUP = 1, 8

device = isoshard.init()
torch.use_deterministic_algorithms(True)  # a GPU's kernels may otherwise vary from run to run
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=16, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
policy = isoshard.shard(transformers.LlamaForCausalLM(config), exact=True)
optimizer = torch.optim.AdamW(policy.parameters(), lr=0.01)
prompts = torch.randint(2, 16, (3, 1, 4)).to(device)  # on 2 ranks, one takes two and one takes one
history = []

for step in range(8):
    rewards = []
    # Inside this block ranks may generate different numbers of tokens, and of groups.
    with isoshard.microbatches(policy, prompts, seed=step) as share:
        for prompt in share:
            samples = policy.generate(
                prompt,
                do_sample=True,
                num_return_sequences=GROUP,
                max_new_tokens=6,
                eos_token_id=END,
                pad_token_id=END,
            )
            answers = samples[:, prompt.shape[1] :]
            ended = answers == END
            counted = ended.cumsum(1) - ended.int() == 0  # up to and including the first END
            reward = (answers % 2 == 0).sum(1) / 6
            advantage = (reward - reward.mean()) / (reward.std() + 1e-4)
            hidden = policy.model(samples).last_hidden_state[:, prompt.shape[1] - 1 : -1]
            log_probs = isoshard.nn.token_log_probs(hidden, policy.lm_head, answers)
            loss = -(advantage * (log_probs * counted).sum(1) / counted.sum(1)).mean()
            (loss / len(prompts)).backward()
            rewards.append(reward.mean())
    isoshard.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    history.append(torch.stack(isoshard.collect(policy, rewards)).mean().item())

print(f"reward {history[0]:.4f} -> {history[-1]:.4f}")
