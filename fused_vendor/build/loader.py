"""Loads built libraries into this process and wraps their entry point in a callable."""

import ctypes
import functools
import importlib.util
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fused_vendor.build.builder import ensure
from fused_vendor.build.spec import BINDING, BuildError, BuildSpec

# Held while loading only. Builds are serialised by their own file locks, so one never delays another.
_loading = threading.Lock()
_libraries: dict[BuildSpec, tuple[ctypes.CDLL, ModuleType]] = {}
# Without this, each new shape would compile a broken variant again.
_failures: dict[BuildSpec, BuildError] = {}
# None until a kernel has needed it. Its readers of tensors only save time, so it is never built for them.
loaded_binding: ModuleType | None = None


@functools.cache
def _import_binding(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(BINDING.name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load(spec: BuildSpec) -> tuple[ctypes.CDLL, ModuleType]:
    if spec in _libraries:
        return _libraries[spec]
    if spec in _failures:
        raise _failures[spec].with_traceback(None)
    try:
        binding, library = ensure([BINDING, spec])
    except BuildError as error:
        if error.reason == "build_failed":
            _failures[spec] = error
        raise
    # Neither has a run-time search path: they use the CUDA and torch libraries that torch has loaded.
    try:
        with _loading:
            return _libraries.setdefault(spec, (ctypes.CDLL(str(library)), _import_binding(binding)))
    except (OSError, ImportError) as error:
        message = f"{spec.name} cannot be loaded: {error}. Delete the library to have it built again."
        raise BuildError("load_failed", message) from error


def load_library(spec: BuildSpec) -> ctypes.CDLL:
    """Loads a kernel library, first building it and the binding side by side if need be."""
    return _load(spec)[0]


def _offset(structure: Any, path: str) -> int:
    """Of a field, or with dots, of a field within one."""
    name, _, rest = path.partition(".")
    offset: int = getattr(type(structure), name).offset
    return offset + _offset(getattr(structure, name), rest) if rest else offset


def launcher(
    spec: BuildSpec,
    params: ctypes.Structure,
    *,
    inputs: Sequence[str],
    outputs: Mapping[str, tuple[Sequence[Any], torch.dtype]],
    device_index: int,
    rows: str | None = None,
    row_stride: str | None = None,
    lengths: Sequence[str] = (),
    workspace_bytes: int = 0,
    order: Sequence[int] = (),
) -> Callable[..., Any]:
    """A callable that runs the library's `fv_launch` on the current stream, with a copy of `params`.

    It takes a tensor or None for each input, then optionally for each output, and writes their addresses into
    the fields of those names. It allocates the outputs that were not given, and returns the output, or a
    tuple of several. It checks devices only: shapes, strides and dtypes are the caller's to get right.

    The 32-bit field `rows` gets the first input's row count on each call. An output's shape may then start
    with `...`, which stands for that input's leading dimensions. Of the 64-bit fields,
    `row_stride` gets the distance between its rows, and those in `lengths` the last leading dimension.

    `order` lists the first output's dimensions as they are to lie in memory, outermost first.
    """
    global loaded_binding
    library, loaded_binding = _load(spec)
    library.fv_params_bytes.restype = ctypes.c_size_t
    if (expected := library.fv_params_bytes()) != ctypes.sizeof(params):
        raise TypeError(f"{spec.name} takes {expected} bytes of params, got {ctypes.sizeof(params)}")
    return loaded_binding.make_launcher(
        spec.name,
        ctypes.cast(library.fv_launch, ctypes.c_void_p).value,
        bytes(params),
        [_offset(params, name) for name in inputs],
        rows and _offset(params, rows),
        row_stride and _offset(params, row_stride),
        [_offset(params, name) for name in lengths],
        [
            (_offset(params, name), ... in shape, [size for size in shape if size is not ...], dtype)
            for name, (shape, dtype) in outputs.items()
        ],
        device_index,
        workspace_bytes,
        order,
    )


def refitted(run: Callable[..., Any], params: bytes, shapes: Sequence[Sequence[int]]) -> Callable[..., Any]:
    """A copy of a `launcher` with other params, and a new shape for each output. It is quick to make."""
    return loaded_binding.refit(run, params, shapes)  # type: ignore[union-attr]
