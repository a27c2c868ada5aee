import pytest

from isoshard.parallel import peers
from isoshard.transport import open_transport


@pytest.fixture(params=["shared", "p2p", "collective"])
def transport(request, monkeypatch):
    """Parallel code takes the best transport; this makes it take each."""
    monkeypatch.setattr(peers, "open_transport", lambda _, *a: open_transport(request.param, *a))
    return request.param
