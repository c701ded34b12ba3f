"""Finds the tests of each op, by asking pytest what it would run. This module is also that run's plugin."""

from __future__ import annotations

import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fused_vendor import catalog

# By test file and op, the names of the tests.
TestLinks = dict[str, dict[str, list[str]]]


class CollectionError(RuntimeError):
    """pytest cannot list the tests."""


def collect(root: Path) -> TestLinks:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "links.json")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--collect-only",
            "-q",
            "-p",
            __name__,
            f"--links={output}",
        ]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
        if done.returncode:
            details = (done.stdout + done.stderr).strip()[-600:]
            raise CollectionError(f'the tests cannot be listed. Run: pip install ".[test]"\n{details}')
        return json.loads(output.read_text())


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--links", type=Path)


def pytest_collection_finish(session: Any) -> None:
    """A test covers the ops that it calls by name, and those that are its parameters."""
    ops = set(catalog.operators())
    called: dict[Any, list[str]] = {}
    links: TestLinks = {}
    for item in session.items:
        if item.function not in called:
            called[item.function] = re.findall(r"\b(?:fv|extras)\.(\w+)", inspect.getsource(item.function))
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        given = [str(getattr(each, "name", getattr(each, "__name__", each))) for each in parameters]
        for op in sorted(ops.intersection([*called[item.function], *given])):
            names = links.setdefault(item.nodeid.partition("::")[0], {}).setdefault(op, [])
            names += [item.originalname] * (item.originalname not in names)
    session.config.getoption("--links").write_text(json.dumps(links))
