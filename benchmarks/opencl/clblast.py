"""CLBlast's float32 GEMM, on the device and the queue of our OpenCL back end."""

from __future__ import annotations

import ctypes
from ctypes import c_float, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.opencl import driver
from fused_vendor.core.activations import activate
from fused_vendor.core.op import Op

from ..peers import Function, Unavailable
from .steps import Buffers, Steps

NAME = "CLBlast"
OPS = ("linear", "matmul")
LIBRARY = "libclblast.so.1"
ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise Unavailable(f"{function.__name__} returned {status}")


def product(op: Op[Any], a: Tensor, b: Tensor, *_: Any) -> Steps:
    """The op's bare product."""
    if obstacle := driver.obstacle():
        raise Unavailable(obstacle.message)
    if a.dtype != torch.float32 or (a.dim(), b.dim()) != (2, 2):
        raise Unavailable("it is compared on float32 matrices only")
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise Unavailable(f"it is not installed ({error})") from error

    device, b = driver.device(), b.T if op.name == "linear" else b
    (m, k), n = a.shape, b.shape[1]
    stored = a.contiguous(), b if b.is_contiguous() else b.T.contiguous()
    shape = ROW_MAJOR, AS_IT_IS, AS_IT_IS if b.is_contiguous() else TRANSPOSED, *map(c_size_t, (m, n, k))
    places = [(c_size_t(0), c_size_t(width)) for width in (k, stored[1].shape[1], n)]  # offset and row stride
    queue = ctypes.byref(c_void_p(device.queue.int_ptr))
    # Left to itself, it would allocate its scratch memory within the timed call.
    scratch = c_size_t()
    _call(library.CLBlastSGemmTempBufferSize, *shape, *sum(places, ()), queue, ctypes.byref(scratch))

    def upload() -> Buffers:
        buffers = [device.allocate(size) for size in (a.nbytes, b.nbytes, 4 * m * n, scratch.value or 4)]
        for buffer, tensor in zip(buffers, stored, strict=False):
            device.write(buffer, tensor.flatten())
        return buffers

    def enqueue(buffers: Buffers) -> None:
        *matrices, room = [c_void_p(each.int_ptr) for each in buffers]
        left, right, out = [(matrix, *place) for matrix, place in zip(matrices, places, strict=True)]
        gemm = library.CLBlastSgemmWithTempBuffer
        _call(gemm, *shape, c_float(1), *left, *right, c_float(0), *out, queue, None, room)

    def download(buffers: Buffers) -> Tensor:
        device.read(buffers[2], result := a.new_empty(m * n))
        return result.view(m, n)

    return Steps(upload, enqueue, download)


def _finished(result: Tensor, bias: Any, scale: None, residual: Any, activation: str | None) -> Tensor:
    result = activate(result if bias is None else result + bias, activation)
    return result if residual is None else result + residual


def finder(op: Op[Any], *arguments: Any) -> Function:
    """It has no epilogue, so torch applies that on the host."""

    def run(a: Tensor, b: Tensor, *epilogue: Any) -> Tensor:
        result = product(op, a, b).run()
        return _finished(result, *epilogue) if epilogue else result

    return run
