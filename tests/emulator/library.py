"""Loads a kernel library onto the emulator, and launches it."""

import ctypes
import functools
import subprocess

import torch

from fused_vendor.build import BuildSpec
from fused_vendor.build.recipe import SOURCE_ROOT, Recipe
from tests.emulator import building

# When asynchronous work lands, and in which order warps run. A number is the seed of a random schedule.
SCHEDULES = ("late", "early", 1)
POISON = 0xFF  # NaN in every float type, and -1
ALIGNMENT = 512  # as torch allocates on a GPU


class KernelFault(AssertionError):
    """The kernel did what a GPU forbids, or what works there only by luck."""


@functools.cache
def _runtime():
    runtime = ctypes.CDLL(str(building.runtime()))
    runtime.emulator_take_fault.restype = ctypes.c_char_p
    runtime.emulator_launches.restype = ctypes.c_uint64
    return runtime


def _raise_fault():
    if message := _runtime().emulator_take_fault():
        readable = subprocess.run(["c++filt", "--no-params"], input=message, capture_output=True).stdout
        raise KernelFault((readable or message).decode())


def _read_module(name, ptx):
    _runtime().emulator_read_module(name.encode(), ptx.encode())
    _raise_fault()


def _extent(tensor):
    """From its first element to its last. The rest of its storage is out of bounds."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


def _prepare(tensors, sm_count, schedule):
    kind, seed = (2, schedule) if isinstance(schedule, int) else (("late", "early").index(schedule), 0)
    words = [word for tensor in tensors for word in _extent(tensor)]
    memory = (ctypes.c_uint64 * len(words))(*words)
    _runtime().emulator_prepare(sm_count, kind, ctypes.c_uint64(seed), memory, len(words) // 2)


def poisoned(shape, dtype=torch.uint8):
    """A new tensor, in which whatever the kernel leaves unwritten is NaN."""
    size = torch.Size(shape).numel() * dtype.itemsize
    buffer = torch.full([size + ALIGNMENT], POISON, dtype=torch.uint8)
    storage = buffer.untyped_storage()[-buffer.data_ptr() % ALIGNMENT :]
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape)


def launch_count():
    """How many kernels the emulator has run in this process."""
    return _runtime().emulator_launches()


class Library:
    """A library built from `recipe`, with the real flags, whose launches run on the emulator."""

    def __init__(self, recipe):
        folder = building.library(recipe)
        _read_module(str(folder / "variant.ptx"), (folder / "variant.ptx").read_text())
        self.name, self._host = recipe.spec.name, ctypes.CDLL(str(folder / "variant.so"))
        self._host.fv_launch.restype = ctypes.c_char_p
        self._host.fv_launch.argtypes = [ctypes.c_void_p] * 3
        self.fv_params_bytes = self._host.fv_params_bytes

    @staticmethod
    @functools.cache
    def of(spec):
        return Library(Recipe.of(spec))

    @staticmethod
    @functools.cache
    def of_file(path, **defines):
        """Of a .cu file anywhere, which may include the headers under cpp/."""
        spec = BuildSpec(
            path.stem, path.name, "sm_90a", tuple((name, str(defines[name])) for name in defines)
        )
        files = {path.name: path.read_bytes()}
        for line in path.read_text().splitlines():
            if line.startswith('#include "') and (SOURCE_ROOT / (header := line.split('"')[1])).is_file():
                files |= Recipe.of(BuildSpec("header", header, "sm_90a")).files
        return Library(Recipe(spec, files))

    def launch(self, params, tensors, *, workspace_bytes=0, sm_count=132, schedule="late", is_settled=None):
        """Calls fv_launch on a ctypes structure. It may touch only `tensors`."""
        assert ctypes.sizeof(params) == self.fv_params_bytes(), "the structure differs from the kernel's"
        workspace = poisoned([workspace_bytes])
        _prepare([*tensors, workspace], sm_count, schedule)
        for index, tensor in enumerate(tensors):
            if is_settled and is_settled(tensor):
                _runtime().emulator_settle(index)
        error = self._host.fv_launch(
            ctypes.byref(params), workspace.data_ptr() if workspace_bytes else None, None
        )
        _raise_fault()
        if error:
            raise RuntimeError(f"{self.name}: {error.decode()}")


def run_ptx(ptx, *arguments, blocks=1, threads=32, shared_bytes=0, sm_count=132, schedule="late"):
    """Runs the only kernel of this PTX. An argument is a tensor, an integer or a ctypes value."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    values = [ctypes.c_int64(each) if isinstance(each, int) else each for each in values]
    _read_module("the given PTX", ptx)
    _prepare(tensors, sm_count, schedule)
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _runtime().emulator_launch(blocks, threads, shared_bytes, addresses)
    _raise_fault()
