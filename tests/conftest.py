import pytest
import torch

# Tests of these packages make their models and data on the rank's device.
ON_DEVICE = {"sharding", "optim", "parallel", "checkpoint", "transport", "quant"}


@pytest.fixture(autouse=True)
def default_device(request):
    """New tensors go to the test's device, unless the test names another."""
    if request.path.parent.name not in ON_DEVICE:
        yield
        return
    device = request.getfixturevalue("device")
    # Naming the CPU would leave a mode on, which slows every torch call.
    torch.set_default_device(None if device.type == "cpu" else device)
    yield
    torch.set_default_device(None)
