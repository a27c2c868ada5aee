import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress

import psutil
import pytest

from isoshard.runtime.device import VISIBLE_DEVICES

RECORDER = """
import json, pytest

@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    reports = [
        {"name": each.head_line, "category": category, "text": each.longreprtext,
         "when": each.when, "sections": dict(each.sections), **dict(each.user_properties)}
        for category, reports in terminalreporter.stats.items()
        for each in reports
        if category and isinstance(each, pytest.TestReport)
    ]
    with open("reports.json", "w") as file:
        json.dump(reports, file)
"""


class Session:
    """pytest, running in a process and a project of its own, with no accelerator."""

    def __init__(self, folder, files, arguments):
        self.folder = folder
        files = {"pytest.ini": "[pytest]", **files}
        files["conftest.py"] = RECORDER + files.get("conftest.py", "")
        for name, text in files.items():
            (folder / name).write_text(text)
        self.process = psutil.Popen(
            [sys.executable, "-m", "pytest", f"--basetemp={folder / 'temp'}", *arguments],
            cwd=folder,
            env=os.environ | dict.fromkeys(VISIBLE_DEVICES, ""),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self):
        self.output = self.process.communicate(timeout=600)[0]
        assert (self.folder / "reports.json").exists(), self.output
        self.reports = defaultdict(list)
        for report in json.loads((self.folder / "reports.json").read_text()):
            self.reports[report["name"].partition("[")[0]].append(report)
        return self

    def categories(self, name):
        return [report["category"] for report in self.reports[name]]

    def kill(self):
        with self.process, suppress(psutil.NoSuchProcess):
            self.process.kill()


@pytest.fixture(scope="module")
def start_pytest(tmp_path_factory):
    with ExitStack() as stack:

        def start(files, *arguments):
            session = Session(tmp_path_factory.mktemp("project"), files, arguments)
            stack.callback(session.kill)
            return session

        yield start
