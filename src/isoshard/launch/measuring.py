"""When coverage.py measures the parent, it measures the ranks too.

coverage's own support for subprocesses needs settings in the user's project, and saves at exit,
which a killed rank never reaches.
"""

import os
import shutil
import sys
import tempfile
import warnings
from dataclasses import dataclass
from typing import Any

_OPTIONS = (
    *("branch", "concurrency", "cover_pylib", "include", "omit", "relative_files"),
    *("source", "source_pkgs", "source_dirs"),
)


@dataclass(frozen=True)
class Measurement:
    """One rank's coverage. The parent creates and merges it, and the rank starts it."""

    options: dict[str, Any]
    folder: str

    @classmethod
    def of_this_process(cls) -> "Measurement | None":
        if (current := _current()) is None:
            return None
        options = {}
        for name in _OPTIONS:
            try:
                options[f"run:{name}"] = current.get_option(f"run:{name}")
            except sys.modules["coverage"].CoverageException:  # Older than this option.
                continue
        return cls(options, tempfile.mkdtemp(prefix="isoshard-coverage-"))

    def start(self) -> None:
        import coverage

        measured = coverage.Coverage(os.path.join(self.folder, "data"), config_file=False)
        for name, value in self.options.items():
            measured.set_option(name, value)
        quiet = ["module-not-imported", "module-not-measured", "no-data-collected"]
        measured.set_option("run:disable_warnings", quiet)
        measured.start()

    def merge(self) -> None:
        import coverage

        data = coverage.CoverageData(os.path.join(self.folder, "data"))
        try:
            if (current := _current()) and os.listdir(self.folder):
                data.read()
                current.get_data().update(data)
        except coverage.CoverageException as error:  # Killed while it was writing.
            warnings.warn(f"The coverage of a rank is lost: {error}", stacklevel=1)
        finally:
            data.erase()
            shutil.rmtree(self.folder, ignore_errors=True)


def save() -> None:
    """Write what this rank has covered so far, in case it is killed later."""
    if current := _current():
        current.save()


def _current() -> Any:
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    return measurer and measurer.current()
