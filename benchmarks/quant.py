"""Quantizing and dequantizing on one CPU thread, beside torchao and a plain copy.

python benchmarks/quant.py [--size 2048] [--rounds 15]
"""

import argparse
import statistics
import time
from unittest import mock

import numba
import torch
import torchao
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer, kernels, wire

E4M3 = torch.float8_e4m3fn


def torchao_case(x, quantizer):
    """The same work in torchao, which has blocks along rows only and so transposes for columns."""

    def quantize():
        sources = [x] * quantizer.rowwise + [x.t()] * quantizer.columnwise
        return [to_mx(s.contiguous(), E4M3, 32, ScaleCalculationMode.RCEIL) for s in sources]

    (scales, data), ours = quantize()[0], quantizer(x)
    expected = ours.rowwise_data if quantizer.rowwise else ours.columnwise_data.t()
    assert torch.equal(data.view(torch.uint8), expected), "torchao's bytes differ"
    return quantize, lambda: to_dtype(data, scales, E4M3, 32, torch.float32)


def quantizer_case(x, quantizer):
    return lambda: quantizer(x), quantizer(x).dequantize


def wire_case(x, format):
    data, out = wire.encode(x, format), torch.empty_like(x)
    return lambda: wire.encode(x, format, out=data), lambda: wire.decode(data, format, out=out)


def without_numba(function):
    def run():
        with mock.patch.object(kernels, "_cpu_kernels", lambda: kernels.reference):
            function()

    return run


def seconds(function):
    function()  # or it would inherit the heap that another case left, and pay for its page faults
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="side of the fp32 matrix")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(args.size, args.size)
    cases, peers = {}, {}
    for direction, quantizer in {
        "rowwise": MXFP8Quantizer(columnwise=False),
        "columnwise": MXFP8Quantizer(rowwise=False),
        "both ways": MXFP8Quantizer(),
    }.items():
        peers[f"MXFP8, {direction}"] = f"torchao, {direction}"
        cases[f"MXFP8, {direction}"] = quantizer_case(x, quantizer)
        cases[f"torchao, {direction}"] = torchao_case(x, quantizer)
    cases |= {
        "MXFP8, rowwise, without numba": tuple(map(without_numba, cases["MXFP8, rowwise"])),
        "FP8": quantizer_case(x, Float8CurrentScalingQuantizer()),
        'wire `"mxfp8"`, reused buffers': wire_case(x, "mxfp8"),
        'wire `"fp8"`, reused buffers': wire_case(x, "fp8"),
        "`clone()`": (x.clone, x.clone),
    }
    # Cases take turns, so that a noisy spell slows them all.
    rounds = [
        {name: [seconds(function) for function in pair] for name, pair in cases.items()}
        for _ in range(args.rounds)
    ]

    def cell(name, column):
        def speed(case):
            return x.numel() / statistics.median(times[case][column] for times in rounds) / 1e9

        ratio = f" ({speed(name) / speed(peers[name]):.1f}×)" if name in peers else ""
        return f"{speed(name):.2f}{ratio}"

    print(f"torch {torch.__version__}, torchao {torchao.__version__}, numba {numba.__version__}")
    print("| G elements/s (× torchao) | quantize | dequantize |\n| --- | --- | --- |")
    for name in cases:
        print(f"| {name} | {cell(name, 0)} | {cell(name, 1)} |")


if __name__ == "__main__":
    main()
