"""The quantizers on an accelerator: their speed beside a copy, and their bytes beside the CPU's.

python benchmarks/quant_gpu.py [--size 8192] [--calls 20] [--no-torchao]

The exit status is 1 if a result differs from the CPU's. one_rank.py times FP8 on a slow link.
"""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import torch

from isoshard import quant
from isoshard.nn import BasicLinear
from isoshard.parallel.products import fp8_linear
from isoshard.quant import wire
from isoshard.runtime.device import preferred_type

FP8 = quant.Float8CurrentScalingQuantizer
QUANTIZERS = {
    "FP8": FP8(),
    "MXFP8, rowwise": quant.MXFP8Quantizer(columnwise=False),
    "MXFP8, columnwise": quant.MXFP8Quantizer(rowwise=False),
    "MXFP8, both ways": quant.MXFP8Quantizer(),
}
TORCHAO_LINEAR = "torchao float8, compiled"
PRODUCT_ERROR = 1e-2  # rounding an operand to another FP8 value would make 4e-2


def seconds(function, device, calls):
    """The median of five rounds, after one that compiles."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def round_trip(quantizer, x):
    return quantizer(x).dequantize(dtype=torch.float32).view(torch.int32)


def encode(format, rows, x):
    return wire.encode(x.view(rows, -1), format)


def formats(x):
    """By name: how to quantize, how to dequantize, and a result to compare with the CPU's."""
    cases = {"cast to e4m3": (partial(x.to, torch.float8_e4m3fn), None, None)}
    for name, each in QUANTIZERS.items():
        cases[name] = (partial(each, x), each(x).dequantize, partial(round_trip, each))
    for name in ("fp8", "mxfp8"):
        # A gather sends a weight's rows, and a reduction one long row for each rank.
        for rows in (len(x), 8):
            there, out = partial(encode, name, rows), torch.empty_like(x).view(rows, -1)
            back = partial(wire.decode, there(x), name, out=out)
            cases[f'wire `"{name}"`, {rows:,} rows'] = (partial(there, x), back, there)
    return cases


def torchao_formats(x):
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    # Inductor's C++ lacks the dtype of torchao's scales, so a rehearsal on CPU only traces.
    compiled = partial(torch.compile, dynamic=False, backend="eager" if x.is_cpu else "inductor")
    e4m3 = torch.float8_e4m3fn
    fp8 = partial(compiled(hp_tensor_to_float8_dynamic), x, e4m3, LinearMMConfig())
    there = partial(compiled(to_mx), x, e4m3, 32)
    scales, data = there()
    back = partial(compiled(to_dtype), data, scales, e4m3, 32, x.dtype)
    return {
        "torchao FP8, compiled": (fp8, None, None),
        "torchao MXFP8, rowwise, compiled": (there, back, None),
    }


class Gathered(torch.nn.Module):
    """A layer under `matmul_format`, whose weight has arrived in FP8."""

    def __init__(self, weight):
        super().__init__()
        rounded = FP8()(weight)
        self.weight, self.scale_inv = torch.nn.Parameter(weight.detach()), rounded.scale_inv
        self.codes = torch.nn.Parameter(rounded.data, requires_grad=False)

    def forward(self, x):
        return fp8_linear(x, self.weight, self.codes, self.scale_inv, None)


def layers(inputs, outputs, device, with_torchao):
    options = {"device": device, "dtype": torch.bfloat16}
    dense = partial(torch.nn.Linear, inputs, outputs, bias=False, **options)
    fp8 = {"input_quantizer": FP8(), "weight_quantizer": FP8()}
    ours = BasicLinear(inputs, outputs, grad_output_quantizer=FP8("e5m2"), **fp8, **options)
    cases = {"bf16 `nn.Linear`": dense(), "FP8 `BasicLinear`": ours}
    cases["`matmul_format`"] = Gathered(dense().weight)
    cases["`matmul_format`, compiled"] = compiled_layer(Gathered(dense().weight))
    if with_torchao:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(emulate=not quant.is_fp8_matmul_available(device=device))
        converted = convert_to_float8_training(torch.nn.Sequential(dense()), config=config)
        cases[TORCHAO_LINEAR] = torch.compile(converted)
    return cases


def forward_and_backward(layer, x, gradient):
    output, trained = layer(x), [param for param in layer.parameters() if param.requires_grad]
    return output, *torch.autograd.grad(output, [x, *trained], gradient)


def compiled_layer(layer):
    """A rehearsal on CPU only traces."""
    backend = "aot_eager" if layer.weight.is_cpu else "inductor"
    return torch.compile(layer, backend=backend, dynamic=False, fullgraph=True)


def report_products(size, device):
    """Returns how many cases don't repeat their bits, or are far from the CPU's emulation."""
    print("\n| `matmul_format` | repeats | output, and gradients: error ÷ the CPU's norm |")
    print("| --- " * 3 + "|")
    weight, failures = torch.randn(size // 2, size // 4).bfloat16(), 0
    for tokens, compiled in itertools.product((size // 8 + 1, 1), (False, True)):
        x, gradient = (torch.randn(tokens, n).bfloat16() for n in reversed(weight.shape))
        expected = forward_and_backward(Gathered(weight), x.requires_grad_(), gradient)
        layer = Gathered(weight.to(device))
        layer = compiled_layer(layer) if compiled else layer
        run = partial(forward_and_backward, layer, x.to(device), gradient.to(device))
        first, second = run(), run()
        repeats = all(map(torch.equal, first, second))
        pairs = zip(first, expected, strict=True)
        errors = [((a.cpu().float() - b).norm() / b.float().norm()).item() for a, b in pairs]
        failures += not (repeats and all(error < PRODUCT_ERROR for error in errors))
        name = f"{tokens:,} tokens, {'compiled' if compiled else 'eager'}"
        print(f"| {name} | {repeats} | {', '.join(f'{error:.0e}' for error in errors)} |")
    return failures


def report_formats(x, timed, with_torchao):
    """Returns how many results differ from the CPU's."""
    size, copy = len(x), timed(x.clone)
    sample = (torch.randn(size, size) * torch.randn(size, 1).mul(3).exp()).bfloat16()

    def beside_a_copy(function):
        if function is None:
            return ""
        taken = timed(function)
        return f"{taken * 1e6:,.0f} ({taken / copy:.2f})"

    print(f"`clone()` of {size:,} × {size:,} in bf16 takes {copy * 1e6:,.0f} µs.\n")
    print("| µs (÷ `clone()`) | quantize | dequantize | unlike the CPU's |")
    print("| --- " * 4 + "|")
    cases, different = formats(x) | (torchao_formats(x) if with_torchao else {}), 0
    for name, (there, back, result) in cases.items():
        count = (result(sample.to(x.device)).cpu() != result(sample)).sum() if result else ""
        different += count or 0
        print(f"| {name} | {beside_a_copy(there)} | {beside_a_copy(back)} | {count} |", flush=True)
    return different


def report_layers(size, device, timed, with_torchao):
    tokens, inputs, outputs = 2 * size, size // 2, size * 7 // 4
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, gradient = randn(tokens, inputs, requires_grad=True), randn(tokens, outputs)
    times = {
        name: timed(partial(forward_and_backward, layer, x, gradient))
        for name, layer in layers(inputs, outputs, device, with_torchao).items()
    }
    peer = TORCHAO_LINEAR if with_torchao else next(iter(times))
    print(f"\nFP8 matrix units: {quant.is_fp8_matmul_available(device=device)}\n")
    print(f"| {tokens:,} tokens, {inputs:,} to {outputs:,} | forward and backward, µs | ÷ {peer} |")
    print("| --- " * 3 + "|")
    for name, taken in times.items():
        print(f"| {name} | {taken * 1e6:,.0f} | {taken / times[peer]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="side of the bf16 matrix")
    parser.add_argument("--calls", type=int, default=20, help="in a round")
    parser.add_argument("--device", default=preferred_type())
    parser.add_argument(
        "--torchao",
        action=argparse.BooleanOptionalAction,
        help="time it too; the default on an accelerator, if it is installed",
    )
    args = parser.parse_args()
    if args.torchao is None:
        args.torchao = args.device != "cpu" and find_spec("torchao") is not None
    timed = partial(seconds, device=args.device, calls=args.calls)
    torch.manual_seed(0)
    x = torch.randn(args.size, args.size, device=args.device, dtype=torch.bfloat16)
    different = report_formats(x, timed, args.torchao)
    different += report_products(args.size, args.device)
    report_layers(args.size, args.device, timed, args.torchao)
    sys.exit(1 if different else 0)


if __name__ == "__main__":
    main()
