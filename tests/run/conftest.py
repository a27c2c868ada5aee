import pytest

from isoshard.run import memory


@pytest.fixture(autouse=True)
def host_memory(tmp_path, monkeypatch):
    """Stands for /dev/shm, so that a test which fails leaves nothing there."""
    (tmp_path / "memory").mkdir(exist_ok=True)
    monkeypatch.setenv(memory.VARIABLE, str(tmp_path / "memory"))
    return tmp_path / "memory"
