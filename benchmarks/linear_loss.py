"""Time and peak memory of `isoshard.nn.linear_cross_entropy`, forward and backward, beside peers.

With `--log-probs` it is `token_log_probs`, with the entropy, under a loss that weighs each token.
It runs on an accelerator if there is one, and otherwise on one core.
"""

import argparse
import importlib.util
import itertools
import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.runtime.device import preferred_type

ON_ACCELERATOR = {"classes": 128256, "tokens": 8192, "width": 2048, "dtype": "bfloat16"}
ON_CPU = {"classes": 49152, "tokens": 2048, "width": 576, "dtype": "float32"}
SMALL = {"classes": 4096, "tokens": 256, "width": 64}
TEMPERATURE = 0.7


def plain(hidden, head, target):
    return F.cross_entropy(head(hidden).float(), target)


def policy_loss(log_probs, entropy):
    return -(log_probs.exp() + 0.01 * entropy).mean()


def plain_policy(hidden, head, target):
    log_probs = (head(hidden).float() / TEMPERATURE).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return policy_loss(log_probs.gather(1, target[:, None])[:, 0], entropy)


def our_policy(*inputs):
    return policy_loss(*isoshard.nn.token_log_probs(*inputs, temperature=TEMPERATURE, entropy=True))


def steps(hidden, head, target, log_probs):
    """For each contender, a function that computes both gradients."""
    inputs = hidden, head.weight
    upstream = torch.randn(len(hidden), head.out_features, dtype=hidden.dtype)

    def step(loss):
        return lambda: torch.autograd.grad(loss(hidden, head, target), inputs)

    result = {
        "products": lambda: torch.autograd.grad(head(hidden), inputs, upstream),
        "plain": step(plain),
        "compiled": step(torch.compile(plain)),
        "isoshard": step(isoshard.nn.linear_cross_entropy),
    }
    if log_probs:
        result["summed loss"] = result.pop("isoshard")
        result["token loss"] = step(
            lambda *inputs: isoshard.nn.linear_cross_entropy(*inputs, reduction="none").mean()
        )
        result["plain"], result["compiled"] = step(plain_policy), step(torch.compile(plain_policy))
        result["isoshard"] = step(our_policy)
    elif not hidden.is_cpu and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        result["Liger"] = step(lambda hidden, head, target: liger(head.weight, hidden, target))
    return result


def seconds(step, device):
    if device.type == "cpu":
        start = time.process_time()
        step()
        return time.process_time() - start
    step()  # keeps the device busy while the host launches, as a model would
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def peak_bytes(step, device):
    """The most that is allocated at once, gradients included."""
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        step()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def parse():
    parser = argparse.ArgumentParser(description=__doc__, add_help=False)
    parser.add_argument("--device", type=torch.device, default=preferred_type())
    device = parser.parse_known_args()[0].device
    parser.add_argument("-h", "--help", action="help")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a rehearsal")
    parser.add_argument("--log-probs", action="store_true", help="measure token_log_probs")
    for name in "classes", "tokens", "width":
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3 if device.type == "cpu" else 11)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="contenders beside isoshard")
    parser.set_defaults(**(ON_CPU if device.type == "cpu" else ON_ACCELERATOR))
    if parser.parse_args().small:
        parser.set_defaults(**SMALL)
    return parser.parse_args()


def main():
    options = parse()
    device = options.device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    with device:
        hidden = torch.randn(options.tokens, options.width, dtype=dtype, requires_grad=True)
        head = nn.Linear(options.width, options.classes, bias=False, dtype=dtype)
        target = torch.randint(options.classes, (options.tokens,))
        contenders = steps(hidden, head, target, options.log_probs)
    if options.only:
        contenders = {name: contenders[name] for name in [*options.only, "isoshard"]}
    for step in contenders.values():
        step()  # compiles
    rounds = [[seconds(s, device) for s in contenders.values()] for _ in range(options.rounds)]
    times = dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(
        f"{options.tokens} tokens, width {options.width}, {options.classes} classes, "
        f"{options.dtype}, {device.type}, torch {torch.__version__}"
    )
    print(f"{'':12}{'ms':>10}{'/ isoshard':>12}{'MiB':>9}")
    for name, step in contenders.items():
        ratio, peak = times[name] / times["isoshard"], peak_bytes(step, device) / 2**20
        print(f"{name:12}{times[name] * 1e3:10.2f}{ratio:12.2f}{peak:9.1f}")


if __name__ == "__main__":
    main()
