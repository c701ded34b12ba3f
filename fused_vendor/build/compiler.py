"""Drives one worker process, which is reused because importing torch takes longer than a small kernel."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from fused_vendor.build import toolchain
from fused_vendor.build.recipe import Recipe

WORKER = Path(__file__).with_name("worker.py")
# These would change a library without changing its key.
IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYTORCH_NVCC")


def _worker_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in IGNORED_VARIABLES}
    search_path = [environment.get("PATH", os.defpath), str(toolchain.find_ninja().parent)]
    return environment | {
        "PATH": os.pathsep.join(search_path),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),  # the same torch
        "CUDA_VISIBLE_DEVICES": "",
        # With no GPU in sight cpp_extension needs some value, even for host code. Kernels name their own.
        "TORCH_CUDA_ARCH_LIST": "8.0",
    }


class Compiler:
    """Compiles one recipe at a time. The worker starts with the first."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        self._jobs_started = 0

    def compile(self, recipe: Recipe, folder: Path, log: Path) -> Path | None:
        """Builds in the empty `folder`. Returns the library, or None if `log` tells of a failure."""
        self._jobs_started += 1
        name = f"library{self._jobs_started}"  # cpp_extension renames a library whose name it has seen
        job = {
            "name": name,
            "folder": str(folder),
            "source": str(recipe.lay_out(folder)),
            "log": str(log),
            "compile_flags": recipe.compile_flags,
            "link_flags": recipe.link_flags,
        }
        log.touch()
        if self._worker is None:
            self._worker = subprocess.Popen(
                [sys.executable, str(WORKER)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=_worker_environment(),
                text=True,
            )
        worker = self._worker
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=worker.stdin, flush=True)
        reply = worker.stdout.readline().strip()
        if not reply:
            with log.open("a") as stream:
                print(f"error: the build process ended with status {worker.wait()}", file=stream)
            self.close()
        return folder / f"{name}.so" if reply == "built" else None

    def close(self) -> None:
        """Stops the worker and any compiler under it."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        if worker.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(worker.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        worker.kill()
        with contextlib.suppress(BrokenPipeError), worker:
            pass  # leaving the block closes the pipes and reaps the process
