"""Makes the public ops plan for a Hopper, and launch on the emulator."""

import contextlib
import ctypes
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
from tests.emulator.library import Library, poisoned

LAUNCH_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)


class EmulatedLauncher:
    """The real binding fills in the parameters, and then calls back here instead of the library."""

    def __init__(self, settings, spec, params, *, inputs, outputs, **options):
        self.settings, self.library = settings, Library.of(spec)
        self.inputs, self.outputs = inputs, outputs
        self.workspace_bytes = options.get("workspace_bytes", 0)
        self.callback = LAUNCH_FUNCTION(self._launch)
        stand_in = SimpleNamespace(fv_params_bytes=self.library.fv_params_bytes, fv_launch=self.callback)
        binding = loader._import_binding(*build.ensure([build.BINDING]))
        with mock.patch.multiple(loader, _load=lambda _: (stand_in, binding), loaded_binding=None):
            self.bound = loader.launcher(spec, params, inputs=inputs, outputs=outputs, **options)

    def _launch(self, params, _workspace, _stream):
        try:
            self.library.launch(params, self.tensors, workspace_bytes=self.workspace_bytes, **self.settings)
        except BaseException as error:  # it cannot pass through the binding
            self.error = error

    def __call__(self, *given):
        arguments = [*given, *[None] * (len(self.inputs) + len(self.outputs) - len(given))]
        for position, (shape, dtype) in enumerate(self.outputs.values(), len(self.inputs)):
            if arguments[position] is None:
                arguments[position] = poisoned(
                    (*given[0].shape[:-1], *shape[1:]) if ... in shape else shape, dtype
                )
        self.tensors, self.error = [each for each in arguments if isinstance(each, torch.Tensor)], None
        result = self.bound(*arguments)
        if self.error:
            raise self.error
        return result


@contextlib.contextmanager
def emulated(*, sm_count=132, schedule="late"):
    """Within this, the CPU is a Hopper with `sm_count` SMs, on which only the native back end runs."""
    hopper = replace(device.KNOWN_GPUS["sm_90"], index=-1, name="emulated Hopper", sm_count=sm_count)
    facts_of, obstacle = device.facts_of, Backend.obstacle

    def emulated_facts(place):
        return hopper if place.type == "cpu" else facts_of(place)

    def only_native(backend, facts, **options):
        is_ours = facts != hopper or backend.name == "native"
        return obstacle(backend, facts if is_ours else facts_of(torch.device("cpu")), **options)

    def launcher(*args, **kwargs):
        return EmulatedLauncher({"sm_count": sm_count, "schedule": schedule}, *args, **kwargs)

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith(("fused_vendor", "tests")) and vars(module).get("facts_of") is old:
                module.facts_of = new

    with (
        mock.patch.object(build, "launcher", launcher),
        mock.patch.object(Backend, "obstacle", only_native),
        mock.patch.object(device.DeviceFacts, "torch_device", torch.device("cpu")),
    ):
        plan_cache.forget_plans()
        swap(facts_of, emulated_facts)
        try:
            yield
        finally:
            swap(emulated_facts, facts_of)  # also in modules that were first imported meanwhile
            plan_cache.forget_plans()
