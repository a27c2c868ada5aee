import os
import tempfile

import pytest
import torch
from hypothesis.internal.conjecture import providers

# Hypothesis mixes in constants from whichever of our modules are loaded. Its examples would then
# depend on the tests that ran before, whatever the seed.
providers._get_local_constants = providers.Constants

# Tests of these packages make their models and data on the rank's device.
ON_DEVICE = {"attention", "sharding", "optim", "parallel", "checkpoint", "transport", "quant"}


def pytest_configure(config):
    """Keep tokens out of the user's cache. Ranks inherit the variable."""
    folder = tempfile.TemporaryDirectory()
    os.environ["ISOSHARD_DATA_CACHE"] = folder.name
    config.add_cleanup(folder.cleanup)


@pytest.fixture(autouse=True)
def default_device(request):
    """On an accelerator, new tensors go to it, and its kernels give the same bits every time."""
    on_device = request.path.parent.name in ON_DEVICE
    # Naming the CPU would leave a mode on, which slows every torch call.
    if not on_device or (device := request.getfixturevalue("device")).type == "cpu":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        torch.use_deterministic_algorithms(True)
        torch.set_default_device(device)
        yield
        torch.set_default_device(None)
        torch.use_deterministic_algorithms(False)
