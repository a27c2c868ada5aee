import pytest

from isoshard.quant import kernels


@pytest.fixture(scope="module", params=["reference", "numba"])
def each_backend(request):
    """Run a module's tests with numba, and as if it were not installed."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "reference":
            patch.setattr(kernels, "_cpu_kernels", lambda: kernels.reference)
        yield
