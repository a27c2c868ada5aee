import sys

import pytest
import torch.distributed as dist

from isoshard import cli


@pytest.fixture
def isoshard_command(monkeypatch):
    """Run `isoshard ARGS` in this process. Returns the exit status, or the error message."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["isoshard", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code

    had_group = dist.is_initialized()
    yield run
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()
