"""A script that compiles one library for each line of JSON on its input, and answers each with a line.

torch.utils.cpp_extension takes its settings from the environment and from module globals, and its own lock
outlives a killed build. A separate process keeps all that away from the caller.
"""

import json
import os
import sys
from typing import Any


def compile_library(job: dict[str, Any]) -> bool:
    os.chdir(job["folder"])
    with open(job["log"], "wb") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    from torch.utils import cpp_extension

    # cpp_extension hands these two to the shell unquoted, so they name links in the build folder.
    cpp_extension.CUDA_HOME = "cuda"
    cpp_extension.TORCH_LIB_PATH = "torch"
    try:
        cpp_extension.load(
            job["name"],
            [job["source"]],
            extra_cflags=job["compile_flags"],
            extra_cuda_cflags=job["compile_flags"],
            extra_ldflags=job["link_flags"],
            build_directory=job["folder"],
            with_cuda=True,
            is_python_module=False,
            verbose=True,
        )
    except (OSError, RuntimeError) as error:
        print(error, flush=True)
        return False
    return True


def serve() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        for line in sys.stdin:
            print("built" if compile_library(json.loads(line)) else "failed", file=replies, flush=True)


if __name__ == "__main__":
    serve()
