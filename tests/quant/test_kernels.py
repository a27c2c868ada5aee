import functools

import pytest
import torch
import torch._inductor.config
from support.fp8 import (
    E4M3,
    E5M2,
    assert_equals_reference,
    assert_same,
    by_blocks,
    by_rows,
    every_value,
    into_columns,
    noise,
)
from torch._subclasses import FakeTensorMode

from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer
from isoshard.quant.kernels import compiled, reference
from isoshard.runtime.compiling import on_first_call


@pytest.fixture
def strict_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, fullgraph=True))
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # skips a slow self-test
        yield


# Each kernel takes seconds to compile, so these cases share out the branches.
@pytest.mark.filterwarnings("error:torch.compile failed")
@pytest.mark.parametrize(
    ("run", "dtype", "width", "args"),
    [
        (by_rows, torch.float32, 253, (E5M2, 0.3)),
        (by_blocks, torch.bfloat16, 253, (E4M3, 0.3, 1, True)),
        (into_columns, torch.float16, 256, (E5M2,)),
    ],
)
def test_compiled_equals_the_reference(strict_compiler, run, dtype, width, args):
    values = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    x = torch.cat([values.view(256, 256).to(dtype), noise(32, 256, dtype=dtype)])
    assert_equals_reference(compiled, run, x[:, -width:].contiguous(), *args)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_reference(compiled, run, noise(64, width + 64, dtype=dtype), *args)


def test_without_a_compiler_the_reference_runs_after_one_warning(monkeypatch):
    def broken(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: broken)
    row_amax, x = on_first_call(reference.row_amax), torch.tensor([[1.0, -2.0]])
    with pytest.warns(UserWarning, match="failed on row_amax.*no compiler") as caught:
        assert [row_amax(x).item(), row_amax(x).item()] == [2.0, 2.0]
    assert len(caught) == 1


@pytest.mark.parametrize("quantizer", [Float8CurrentScalingQuantizer(), MXFP8Quantizer()])
def test_quantizers_trace_into_the_callers_graph_without_a_host_sync(quantizer):
    def round_trip(x):
        return quantizer(x).dequantize()

    x = noise(32, 64)
    assert_same(torch.compile(round_trip, backend="eager", fullgraph=True)(x), round_trip(x))
    with FakeTensorMode() as mode:
        assert round_trip(mode.from_tensor(x)).shape == x.shape
