import pytest

from isoshard.parallel import collectives
from isoshard.transport import open_transport


@pytest.fixture(params=["shared", "p2p", "collective"])
def transport(request, monkeypatch, device):
    """Parallel code takes the best transport; this makes it take each that the device has."""
    name = "auto" if request.param == "shared" and device.type != "cpu" else request.param
    monkeypatch.setattr(collectives, "open_transport", lambda _, *a: open_transport(name, *a))
    return name
