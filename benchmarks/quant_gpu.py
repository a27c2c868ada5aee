"""The quantizers on an accelerator: their speed beside a copy, and their bytes beside the CPU's.

python benchmarks/quant_gpu.py [--size 8192] [--calls 20]

torchao is timed too, if it is installed. The exit status is 1 if a result differs from the CPU's.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import torch

from isoshard import quant
from isoshard.nn import BasicLinear
from isoshard.quant import wire
from isoshard.runtime.device import preferred_type

FP8 = quant.Float8CurrentScalingQuantizer
QUANTIZERS = {
    "FP8": FP8(),
    "MXFP8, rowwise": quant.MXFP8Quantizer(columnwise=False),
    "MXFP8, both ways": quant.MXFP8Quantizer(),
}


def microseconds(function, device, calls):
    """The median of five rounds, after one that compiles."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return f"{statistics.median(rounds[1:]) * 1e6:,.0f}"


def round_trip(quantizer, x):
    return quantizer(x).dequantize(dtype=torch.float32)


def formats(x, with_torchao):
    """By name: how to quantize, how to dequantize, and a result to compare with the CPU's."""
    cases = {"`clone()`": (x.clone, None, None)}
    cases["cast to e4m3"] = (partial(x.to, torch.float8_e4m3fn), None, None)
    for name, each in QUANTIZERS.items():
        cases[name] = (partial(each, x), each(x).dequantize, partial(round_trip, each))
    for name in ("fp8", "mxfp8"):
        encode = partial(wire.encode, format=name)
        decode = partial(wire.decode, encode(x), name, out=torch.empty_like(x))
        cases[f'wire `"{name}"`'] = (partial(encode, x), decode, encode)
    if with_torchao:
        from torchao.prototype.mx_formats.mx_tensor import to_mx

        compiled = partial(torch.compile(to_mx), x, torch.float8_e4m3fn, 32)
        cases["torchao MXFP8, rowwise, compiled"] = (compiled, None, None)
    return cases


def layers(inputs, outputs, device, with_torchao):
    options = {"device": device, "dtype": torch.bfloat16}
    dense = partial(torch.nn.Linear, inputs, outputs, bias=False, **options)
    fp8 = {"input_quantizer": FP8(), "weight_quantizer": FP8()}
    ours = BasicLinear(inputs, outputs, grad_output_quantizer=FP8("e5m2"), **fp8, **options)
    cases = {"bf16 `nn.Linear`": dense(), "FP8 `BasicLinear`": ours}
    if with_torchao:
        from torchao.float8 import convert_to_float8_training

        converted = convert_to_float8_training(torch.nn.Sequential(dense()))
        cases["torchao float8, compiled"] = torch.compile(converted)
    return cases


def forward_and_backward(layer, x, gradient):
    torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="side of the bf16 matrix")
    parser.add_argument("--calls", type=int, default=20, help="in a round")
    parser.add_argument("--device", default=preferred_type())
    args = parser.parse_args()
    timed = partial(microseconds, device=args.device, calls=args.calls)
    with_torchao = args.device != "cpu" and find_spec("torchao") is not None
    randn = partial(torch.randn, device=args.device, dtype=torch.bfloat16)
    torch.manual_seed(0)
    sample = (torch.randn(1024, 1024) * torch.randn(1024, 1).mul(3).exp()).bfloat16()

    print(f"| {args.size:,} × {args.size:,} | quantize, µs | dequantize, µs | unlike the CPU's |")
    print("| --- " * 4 + "|")
    different = 0
    for name, (there, back, result) in formats(randn(args.size, args.size), with_torchao).items():
        count = (result(sample.to(args.device)).cpu() != result(sample)).sum() if result else ""
        different += count or 0
        print(f"| {name} | {timed(there)} | {timed(back) if back else ''} | {count} |", flush=True)

    tokens, inputs, outputs = 2 * args.size, args.size // 2, args.size * 7 // 4
    x, gradient = randn(tokens, inputs, requires_grad=True), randn(tokens, outputs)
    print(f"\nFP8 matrix units: {quant.is_fp8_matmul_available(device=args.device)}\n")
    print(f"| {tokens:,} tokens, {inputs:,} to {outputs:,} | forward and backward, µs |")
    print("| --- | --- |")
    for name, layer in layers(inputs, outputs, args.device, with_torchao).items():
        print(
            f"| {name} | {timed(partial(forward_and_backward, layer, x, gradient))} |", flush=True
        )
    sys.exit(1 if different else 0)


if __name__ == "__main__":
    main()
