"""The one way in which our Triton kernels are compiled. It needs no GPU if it is given a target."""

import hashlib
import inspect
import threading
from typing import Any

import triton
from triton.compiler import ASTSource

from fused_vendor.backends.triton import ptx
from fused_vendor.backends.triton.calls import KernelCall

# Triton's hook is one for the whole process.
_hooked = threading.Lock()
_REWRITES = hashlib.sha256(inspect.getsource(ptx).encode()).hexdigest()


class Source(ASTSource):
    def hash(self) -> str:
        """Triton's cache must not return a kernel that was made with other rewrites, or with none."""
        return hashlib.sha256(f"{super().hash()}{self.constants}{_REWRITES}".encode()).hexdigest()


def source_of(call: KernelCall) -> Source:
    return Source(call.function(), *call.signature())


def compile_kernel(call: KernelCall, target: Any = None) -> Any:
    runtime, thread = triton.knobs.runtime, threading.get_ident()

    def mend_ptx(*arguments: Any) -> Any:
        """Triton also calls its hook with no arguments, to ask for additions to its keys."""
        keys = others(*arguments) if others else ("", "")
        if arguments and "ptx" in (stages := arguments[1]) and threading.get_ident() == thread:
            make_ptx = stages["ptx"]
            stages["ptx"] = lambda *inputs: ptx.mended(make_ptx(*inputs))
        return keys

    # The kernels' speed and accuracy were measured with fused multiply-adds, whatever Triton's default is.
    options = {"enable_fp_fusion": True, **call.options}
    with _hooked:
        others, runtime.add_stages_inspection_hook = runtime.add_stages_inspection_hook, mend_ptx
        try:
            return triton.compile(source_of(call), target, options)
        finally:
            runtime.add_stages_inspection_hook = others
