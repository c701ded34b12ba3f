"""A script that compiles the binding in the current folder. Its argument is the job, as JSON.

torch.utils.cpp_extension takes its settings from the environment and from module globals, and its own lock
outlives a killed build. A separate process keeps all that away from the caller.
"""

import json
import os
import sys


def compile_binding(name: str, source: str, compile_flags: list[str], link_flags: list[str]) -> None:
    from torch.utils import cpp_extension

    # cpp_extension hands these two to the shell unquoted, so they name links in the build folder.
    cpp_extension.CUDA_HOME = "cuda"
    cpp_extension.TORCH_LIB_PATH = "torch"
    try:
        cpp_extension.load(
            name,
            [source],
            extra_cflags=compile_flags,
            extra_ldflags=link_flags,
            build_directory=os.getcwd(),
            with_cuda=True,
            is_python_module=False,
            verbose=True,
        )
    except (OSError, RuntimeError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    compile_binding(*json.loads(sys.argv[1]))
