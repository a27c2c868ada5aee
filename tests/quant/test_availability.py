import pytest
from torch._subclasses import FakeTensorMode

from isoshard import quant
from isoshard.quant import availability


@pytest.fixture(autouse=True)
def forget_answers(monkeypatch):
    monkeypatch.setattr(availability, "_reasons", {})


@pytest.mark.parametrize("ask", [quant.is_fp8_available, quant.is_mxfp8_available])
def test_quantizing_is_available_wherever_it_runs(ask):
    assert ask() is True
    assert ask(return_reason=True, device="cpu") == (True, "")
    available, reason = ask(return_reason=True, device="fpga")
    assert available is False and reason.startswith("Not supported on fpga")


@pytest.mark.parametrize("ask", [quant.is_fp8_matmul_available, quant.is_mxfp8_matmul_available])
def test_matrix_support_is_a_separate_question(ask):
    assert ask(device="cpu") is False
    assert "matrix units" in ask(return_reason=True, device="cpu")[1]
    # The meta device checks the arguments of the probe, and nothing else.
    assert ask(return_reason=True, device="meta") == (True, "")


def test_fake_tensors_dont_answer_for_the_device():
    with FakeTensorMode():
        assert not quant.is_fp8_available(device="xla")
