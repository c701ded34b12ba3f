"""Runs the commands that turn a recipe into a library, and stops them when a build is cancelled."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from fused_vendor.build import toolchain
from fused_vendor.build.recipe import Recipe
from fused_vendor.build.spec import BINDING

BINDING_SCRIPT = Path(__file__).with_name("compile_binding.py")
LIBRARY = Path("library.so")
# These would change a library without changing its key.
IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in IGNORED_VARIABLES}
    search_path = [environment.get("PATH", os.defpath), str(toolchain.find_ninja().parent)]
    return environment | {
        "PATH": os.pathsep.join(search_path),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),  # the same torch
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_CUDA_ARCH_LIST": "8.0",  # with no GPU in sight cpp_extension needs one, even for host code
    }


def _commands(recipe: Recipe, unit: Path) -> list[list[str]]:
    """To be run in the build folder. Only the binding needs torch, which is slow to import and to link."""
    if recipe.spec == BINDING:
        job = [LIBRARY.stem, str(unit), recipe.compile_flags, recipe.link_flags]
        return [[sys.executable, str(BINDING_SCRIPT), json.dumps(job)]]
    host = ["-ccbin", *shlex.split(os.environ["CC"])] if os.environ.get("CC") else []
    return [
        ["cuda/bin/nvcc", *host, *recipe.compile_flags, "-c", unit.name, "-o", "variant.o"],
        [*toolchain.host_compiler_command(), "variant.o", *recipe.link_flags, "-o", LIBRARY.name],
    ]


class Compiler:
    """Compiles recipes, for any number of threads, until it is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self.is_closed = False

    def compile(self, recipe: Recipe, folder: Path, log: Path) -> Path | None:
        """Builds in the empty `folder`. Returns the library, or None if `log` tells of a failure."""
        with log.open("w") as stream:
            for command in _commands(recipe, recipe.lay_out(folder)):
                print(shlex.join(command), file=stream, flush=True)
                if failure := self._run(command, folder, stream.fileno()):
                    print(f"error: {Path(command[0]).name} {failure}", file=stream)
                    return None
        return folder / LIBRARY

    def _run(self, command: list[str], folder: Path, log: int) -> str | None:
        """Returns what went wrong, if anything."""
        with self._lock:
            if self.is_closed:
                return "was cancelled"
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=_environment()
                )
            except OSError as error:
                return f"could not start: {error}"
            self._running.add(process)
        status = process.wait()
        with self._lock:
            self._running.remove(process)
        return f"ended with status {status}" if status else None

    def close(self) -> None:
        """Stops every command, and all that runs under it."""
        with self._lock:
            self.is_closed = True
            for command in self._running:
                with contextlib.suppress(psutil.Error):
                    parent = psutil.Process(command.pid)
                    for process in [parent, *parent.children(recursive=True)]:
                        with contextlib.suppress(psutil.Error):
                            process.kill()
