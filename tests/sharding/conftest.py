import pytest


@pytest.fixture
def collectives_like_nccl(request):
    """The tests that name the accelerators' transport run under NCCL's rules."""
    callspec = getattr(request.node, "callspec", None)
    if callspec and callspec.params.get("transport") == "collective":
        request.getfixturevalue("like_nccl")
