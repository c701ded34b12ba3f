"""Makes the public ops plan for a Hopper, and launch on the emulator."""

import contextlib
import copy
import ctypes
import functools
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from fused_vendor import build
from fused_vendor.backends.backend import Backend
from fused_vendor.build import loader
from fused_vendor.core import device
from fused_vendor.runtime import plan_cache
from tests.emulator.library import POISON, Library

LAUNCH_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)


@functools.cache
def _binding():
    return loader._import_binding(*build.ensure([build.BINDING]))


class EmulatedLauncher:
    """The real binding allocates the outputs and fills in the parameters, which the emulator then gets."""

    def __init__(self, settings, spec, params, **options):
        self.library = Library.of(spec)
        self.settings = settings | {"workspace_bytes": options.get("workspace_bytes", 0)}
        self.filled = filled = ctypes.create_string_buffer(ctypes.sizeof(params))
        self.callback = LAUNCH_FUNCTION(
            lambda params, *_: ctypes.memmove(filled, params, len(filled)) and None
        )
        stand_in = SimpleNamespace(fv_params_bytes=self.library.fv_params_bytes, fv_launch=self.callback)
        with mock.patch.object(loader, "_load", lambda _: (stand_in, _binding())):
            self.bound = loader.launcher(spec, params, **options)

    def refitted(self, *args, **kwargs):
        other = copy.copy(self)
        other.bound = loader.refitted(self.bound, *args, **kwargs)
        return other

    def __call__(self, *given):
        result = self.bound(*given)
        outputs = result if isinstance(result, tuple) else (result,)
        for output in outputs:
            if not any(output is each for each in given):
                output.untyped_storage().fill_(POISON)
        tensors = [each for each in (*given, *outputs) if each is not None]
        self.library.launch(self.filled, tensors, **self.settings)
        return result


@contextlib.contextmanager
def emulated(*, sm_count=132, schedule="late", is_settled=None):
    """Within this, the CPU is a Hopper with `sm_count` SMs, on which only the native back end runs.

    A kernel may read a tensor before it waits for the kernel ahead of it only if `is_settled(tensor)`.
    """
    hopper = replace(device.KNOWN_GPUS["sm_90"], index=-1, name="emulated Hopper", sm_count=sm_count)
    facts_of, obstacle = device.facts_of, Backend.obstacle

    def emulated_facts(place):
        return hopper if place.type == "cpu" else facts_of(place)

    def only_native(backend, facts, **options):
        is_ours = facts != hopper or backend.name == "native"
        return obstacle(backend, facts if is_ours else facts_of(torch.device("cpu")), **options)

    def launcher(*args, **kwargs):
        settings = {"sm_count": sm_count, "schedule": schedule, "is_settled": is_settled}
        return EmulatedLauncher(settings, *args, **kwargs)

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith(("fused_vendor", "tests")) and vars(module).get("facts_of") is old:
                module.facts_of = new

    with (
        mock.patch.multiple(build, launcher=launcher, refitted=EmulatedLauncher.refitted, create=True),
        mock.patch.object(Backend, "obstacle", only_native),
        mock.patch.object(loader, "loaded_binding", loader.loaded_binding),
        mock.patch.object(device.DeviceFacts, "torch_device", torch.device("cpu")),
    ):
        plan_cache.forget_plans()
        swap(facts_of, emulated_facts)
        try:
            yield
        finally:
            swap(emulated_facts, facts_of)  # also in modules that were first imported meanwhile
            plan_cache.forget_plans()
