import pytest

from isoshard.quant import kernels


@pytest.fixture(scope="module", params=["reference", "fast"])
def each_backend(request):
    """Run a module's tests with the device's fast kernels, and with the reference ones."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setattr(kernels, "_cpu_kernels", lambda: kernels.reference)
            patch.setattr(kernels, "compiled", kernels.reference)
        yield
