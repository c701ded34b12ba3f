"""Reads the library's interface, for both the recording of a release and the tests against it."""

import argparse
import importlib
import inspect
import runpy
from unittest import mock

import torch

import fused_vendor as fv
from fused_vendor import catalog
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.op import OPS, Sample
from fused_vendor.tools.workloads import problem_of
from tests.programs.counting import fused_calls


def public(name):
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def parameters(function):
    """The kind and the default of each, in order."""
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def result_fields():
    """The attributes and keys of what the public functions return or raise."""

    def attributes(value):
        return [name for name in dir(value) if not name.startswith("_") and not hasattr(Exception, name)]

    explained = fv.explain(fv.log_softmax, torch.ones(2, 4))
    return {
        "optimize": attributes(fv.optimize(torch.nn.Linear(4, 4).eval())),
        "explain": attributes(explained),
        "explain's meta": list(explained.meta),
        "availability": list(fv.availability()),
        "availability's values": attributes(fv.availability()["torch"]),
        "catalog.kernels": attributes(catalog.kernels("linear", "triton")[0]),
        "BackendError": attributes(fv.BackendError("unaligned", "")),
    }


def schema_of(name):
    return getattr(torch.ops.fused_vendor, name).default._schema


def parser_of(module):
    """The parser of `python -m module`. The command itself does not run."""

    class Found(BaseException):
        pass

    def stop(parser, *_):
        raise Found(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            runpy.run_module(module, run_name="__main__")
    except Found as found:
        return found.args[0]
    raise AssertionError(f"{module} parsed no arguments")


def _argument(value):
    if isinstance(value, dict):
        dtype = getattr(torch, value["dtype"])
        return torch.empty_strided(value["shape"], value["strides"], dtype=dtype, device="meta")
    return tuple(map(_argument, value)) if isinstance(value, list) else value


def implementation_and_problem(call):
    """For a stored call on an H100. With no GPU, only internals can tell which configurations it takes."""
    op = OPS[call["op"]]
    sample = Sample("", _argument(call["args"]), {k: _argument(v) for k, v in call["kwargs"].items()})
    return op.implementation(call["backend"]), problem_of(op, sample, KNOWN_GPUS["sm_90"])


def run(model, inputs):
    """The first result, and the fused ops that ran."""
    with torch.no_grad(), fused_calls() as calls:
        result = model(*inputs)
    return result if isinstance(result, torch.Tensor) else result[0], [call.op for call in calls]
