"""Describes a device as another GPU, and plants kernels on it."""

import json
import sys
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import fused_vendor as fv
from fused_vendor.backends.triton.launch import TritonImplementation
from fused_vendor.compile import backend
from fused_vendor.core import device
from fused_vendor.core.device import KNOWN_GPUS, DeviceFacts
from fused_vendor.policy.races import entrants
from fused_vendor.runtime import plan_cache
from tests.compile.support import reported

A100 = KNOWN_GPUS["sm_80"]
L40S = DeviceFacts("cuda", 0, "NVIDIA L40S", (8, 9), 142, 96 * 2**20, 99 * 1024)


def as_in_a_new_process():
    torch.compiler.reset()
    plan_cache.forget_plans()
    entrants.backends_for.cache_clear()
    entrants.version_for.cache_clear()


def describe_gpu_as(monkeypatch, facts):
    real = device.facts_of

    def described(place):
        return replace(facts, index=place.index) if place.type == "cuda" else real(place)

    for name, module in [*sys.modules.items()]:
        if name.startswith("fused_vendor") and vars(module).get("facts_of") is real:
            monkeypatch.setattr(module, "facts_of", described)


def plant(monkeypatch, change):
    """Each Triton launch becomes `change(run, *tensors)`."""
    prepare = TritonImplementation.prepare

    def planted(self, problem, config):
        launch = prepare(self, problem, config)
        return replace(launch, run=lambda *tensors: change(launch.run, *tensors), resized=None)

    monkeypatch.setattr(TritonImplementation, "prepare", planted)


def kept(path):
    return json.loads(path.read_text())["races"]


class Mlp(nn.Module):
    def __init__(self, width=32, inner=48):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Optimized:
    """These two are called as the model is, and then tell what was rewritten, and why the rest was not."""

    def __init__(self, model):
        self.report, self.run = fv.optimize(model), model

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    @property
    def rewrites(self):
        return {each for steps in self.report.fused.values() for each in steps.split("; ")}

    @property
    def told(self):
        return str(self.report)


class Compiled:
    def __init__(self, model, **settings):
        self.run, self.outcomes = torch.compile(model, backend=backend, **settings), []

    def __call__(self, *args, **kwargs):
        with reported() as outcomes:
            result = self.run(*args, **kwargs)
        self.outcomes += outcomes
        return result

    @property
    def rewrites(self):
        return {each.what for each in self.outcomes if each.rewritten}

    @property
    def told(self):
        return "\n".join(Counter(each.reason for each in self.outcomes if each.reason))
