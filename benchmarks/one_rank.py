"""Step time and memory of one rank of a large job, on one accelerator, beside FSDP2.

python benchmarks/one_rank.py [--model 1b] [--tokens 4096] [--link 350] [ENGINE ...]

Compute, memory, streams and host work are real. The peers are not: a collective copies this rank's
own values, and occupies one stream for as long as its bytes would occupy the link.
An engine is floor (no communication), fsdp2 or isoshard, and then any of +exact, +fp8, +mxfp8,
+matmul, +sharded, +offload, +reduce16, +clip, +checkpoint and +compile. +fp8 and +mxfp8 compress
the transfers, and +matmul multiplies large layers in FP8. +graph captures the whole step in a CUDA
graph, and +replay is `forward_backward(graph=True)`.
"""

import argparse
import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.launch.launcher import Launcher
from isoshard.runtime import c10d
from isoshard.runtime.device import preferred_type, select_device
from isoshard.testing import RankError
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES, Shape

_LLAMA = {"vocabulary": 32000, "rotary_base": 5e5}
MODELS = SHAPES | {
    "0.4b": Shape(width=896, blocks=24, heads=14, kv_heads=2, hidden=4864, **_LLAMA),
    "1b": Shape(width=2048, blocks=16, heads=32, kv_heads=8, hidden=8192, **_LLAMA),
}
_COMMON = {"clip", "checkpoint", "compile", "graph"}
OPTIONS = {
    "floor": _COMMON,
    "fsdp2": _COMMON | {"offload", "reduce16"},
    "isoshard": _COMMON
    | {"offload", "reduce16", "exact", "fp8", "mxfp8", "matmul", "sharded", "replay"},
}
COPY_BYTES_PER_SECOND = 1.2e12  # The stand-in's own copy counts towards the link's time.
LATENCY_SECONDS = 2e-5
WARM_STEPS = 4  # The last is steady, and `graph=True` captures it.


class Link:
    """Stands in for the collectives. On CPU they take no time."""

    def __init__(self, device, ranks, gigabytes):
        self.module, self.ranks, self.rate = torch.get_device_module(device), ranks, gigabytes * 1e9
        self.stream, self.sent = self.module.Stream(priority=-1), 0
        self.sleep = getattr(self.module, "_sleep", lambda cycles: None)
        for _ in range(2):  # The first round wakes the device up.
            self.module.synchronize()
            start = time.perf_counter()
            self.sleep(200_000_000)
            self.module.synchronize()
        self.hertz = 2e8 / (time.perf_counter() - start)

    def install(self):
        def single(gather, *args, group=None, op=None, async_op=False, **tensors):
            output, source = [*args, *tensors.values()][:2]
            work = self.start(gather, [output], [source])
            return work if async_op else work.wait()

        for name in ("all_gather_into_tensor", "all_gather_single"):
            setattr(dist, name, partial(single, True))
        for name in ("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single"):
            setattr(dist, name, partial(single, False))
        c10d.all_gather = partial(self.start, True)
        c10d.reduce_scatter = partial(self.start, False)
        c10d.all_to_all = lambda *tensors, group: [self.start(False, *tensors)]

    def start(self, gather, outputs, inputs, group=None):
        sent = sum(each.nbytes for each in (outputs if gather else inputs)) * (1 - 1 / self.ranks)
        self.sent += sent
        self.stream.wait_stream(self.module.current_stream())
        with self.module.stream(self.stream):
            for output, source in zip(outputs, inputs, strict=True):
                output, source = output.data.view(-1), source.data.view(-1)
                if gather:
                    rows = output.view(self.ranks, -1)
                    in_place = rows.data_ptr() == source.data_ptr()
                    rows[int(in_place) :].copy_(source)
                else:
                    output.copy_(source[: output.numel()])
            copying = sum(each.nbytes for each in outputs) / COPY_BYTES_PER_SECOND
            self.sleep(int(max(sent / self.rate - copying, LATENCY_SECONDS) * self.hertz))
        return Work(self.module, self.stream.record_event(), (outputs, inputs))


class Work:
    """Like NCCL's, it keeps its tensors alive until `wait`, which blocks only the stream."""

    def __init__(self, module, event, tensors):
        self.module, self.event, self.tensors = module, event, tensors

    def wait(self):
        self.module.current_stream().wait_event(self.event)
        self.tensors = None


def build(kind, options, args, device):
    mesh = init_device_mesh(device.type, (args.ranks,))
    with torch.device("meta"):
        model = Llama(MODELS[args.model])
    for layer in model.layers:
        if "checkpoint" in options:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        if "compile" in options:
            layer.compile()
    reduce = torch.bfloat16 if "reduce16" in options else torch.float32
    offload = "offload" in options
    if kind == "floor":
        model.bfloat16()
    elif kind == "fsdp2":
        settings = {"offload_policy": CPUOffloadPolicy()} if offload else {}
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce)
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, **settings)
    else:
        wire = next((name for name in ("fp8", "mxfp8") if name in options), None)
        precision = isoshard.Precision(
            compute=torch.bfloat16,
            reduce=reduce,
            gather_format=wire,
            reduce_format=wire,
            matmul_format="fp8" if "matmul" in options else None,
        )
        settings = {"exact": "exact" in options, "precision": precision, "offload": offload}
        isoshard.shard(model, mesh=mesh, transport="collective", **settings)
    model.to_empty(device="cpu" if offload and kind == "fsdp2" else device)
    with torch.no_grad():
        for param in model.parameters():
            local = param if kind == "floor" else param.to_local()
            local.normal_(*((0, 0.02) if param.ndim > 1 else (1, 0.01)))
    return model


def make_step(kind, options, args, device):
    model = build(kind, options, args, device)
    params = list(model.parameters())
    if kind == "floor":  # It drops each gradient at once, and steps a share of fp32 weights.
        for param in params:
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        params = [torch.randn(param.numel() // args.ranks, device=device) for param in params]
        for param in params:
            param.grad = torch.randn_like(param)
    if "sharded" in options:
        optimizer = isoshard.ShardedOptimizer(params, torch.optim.AdamW, lr=1e-6, fused=True)
    else:
        optimizer = torch.optim.AdamW(params, lr=1e-6, fused=True, capturable="graph" in options)
    clip = isoshard.clip_grad_norm_ if kind == "isoshard" else torch.nn.utils.clip_grad_norm_
    tokens = torch.randint(MODELS[args.model].vocabulary, (1, args.tokens + 1), device=device)

    items, seed = [tokens] * args.ranks * args.microbatches, None if "graph" in options else 1

    def loss(model, tokens):
        return F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])

    def step():
        if "replay" in options:
            isoshard.forward_backward(model, items, loss, seed=seed, graph=True)
        elif "exact" in options:
            with isoshard.microbatches(model, range(len(items)), seed=seed) as share:
                for _ in share:
                    loss(model, tokens).backward()
        else:
            for _ in range(args.microbatches):
                loss(model, tokens).backward()
        if "clip" in options:
            clip(params, 1.0)
        optimizer.step()
        if kind != "floor":
            optimizer.zero_grad()

    return step


def measure(engine, args):
    """Median seconds a step, and until the host has queued it; peak bytes; bytes sent a step."""
    kind, *options = engine.split("+")
    device = select_device(args.device)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.ranks)
    link = Link(device, args.ranks, args.link)
    link.install()
    step = make_step(kind, options, args, device)
    for _ in range(WARM_STEPS):
        sent = link.sent
        step()
    sent = link.sent - sent  # a replay counts nothing
    if "graph" in options:
        with link.module.graph(graph := link.module.CUDAGraph()):
            step()
        step = graph.replay
    link.module.synchronize()
    whole, host = [], []
    for _ in range(args.steps):
        start = time.perf_counter()
        step()
        host.append(time.perf_counter() - start)
        link.module.synchronize()
        whole.append(time.perf_counter() - start)
    peak = float("nan") if device.type == "cpu" else torch.accelerator.max_memory_allocated()
    return statistics.median(whole), statistics.median(host), peak, sent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["floor", "fsdp2", "isoshard"])
    parser.add_argument("--model", choices=MODELS, default="1b")
    parser.add_argument("--tokens", type=int, default=4096, help="in a micro-batch")
    parser.add_argument("--microbatches", type=int, default=1, help="per rank and step")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--link", type=float, default=350, help="GB/s that a rank can send")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=8, help="for an offloaded optimizer")
    parser.add_argument("--device", default=preferred_type())
    args = parser.parse_args()
    for kind, *options in (engine.split("+") for engine in args.engines):
        if kind not in OPTIONS or not OPTIONS[kind].issuperset(options):
            parser.error(f"{'+'.join([kind, *options])} is no engine. See --help.")
    print(f"{args.model}, {args.tokens:,} tokens, one rank of {args.ranks}, {args.link:g} GB/s\n")
    print("| engine | ms a step | ms on the host | peak GiB | GB sent |\n" + "| --- " * 5 + "|")
    failures = []
    settings = {"device": args.device, "threads": args.threads, "process_group": False}
    with Launcher():  # A new process for each engine, and one import of torch.
        for engine in args.engines:
            try:
                ((step, host, peak, sent),) = isoshard.spawn(measure, 1, engine, args, **settings)
            except RankError as error:
                failures.append(f"{engine}: {error}")
                continue
            figures = f"{step * 1e3:,.1f} | {host * 1e3:,.1f} | {peak / 2**30:.1f}"
            print(f"| {engine} | {figures} | {sent / 1e9:.3g} |", flush=True)
    sys.exit("\n\n".join(failures) or None)


if __name__ == "__main__":
    main()
