"""Lists what a release promises: names, signatures, operators, flags, reason codes and configurations."""

import argparse
import importlib
import pkgutil
import re
import sys
from pathlib import Path

import torch

import fused_vendor as fv
from fused_vendor import kernels
from fused_vendor.core.op import OPS, Sample
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
from tests.release import probes

COMMANDS = ("fused_vendor", "benchmarks.run_all", "benchmarks.superset_map")
# For the flags that have no list of choices. Any other is given a number.
VALUES = {"shape": ["64x32x16", "64×32×16"], "device": ["cpu", "cuda", "cuda:0"], "plot": ["chart.svg"]}


def signatures():
    modules = ("fused_vendor", "fused_vendor.extras", "fused_vendor.catalog")
    names = [f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__]
    for entry in pkgutil.iter_modules(kernels.__path__, "fused_vendor.kernels."):
        names += [f"{entry.name}.{n}" for n in dir(importlib.import_module(entry.name)) if "fused_" in n]
    return {name: probes.parameters(probes.public(name)) for name in names}


def schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fused_vendor::")]
    return [str(probes.schema_of(name.partition("::")[2])) for name in sorted(names)]


def command_lines(parser):
    """Between them they use every flag, every choice and every number of values."""
    required = [
        f"{a.option_strings[0]} {VALUES[a.dest][0]}"
        for a in parser._actions
        if a.dest in VALUES and a.required
    ]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from (f"{name} {line}".strip() for line in command_lines(command))
        elif action.dest == "help":
            if parser._subparsers is None:
                yield " ".join(required)
        else:
            listed = re.findall(r"[\w-]+", action.metavar) if str(action.metavar).startswith("{") else None
            values = list(action.choices or listed or VALUES.get(action.dest, ["2"]))
            uses = {0: [""], None: values, "?": ["", *values]}.get(
                action.nargs, [*values, " ".join(values * 2)]
            )
            for flag in action.option_strings or [""]:
                yield from (" ".join(filter(None, [*required, flag, use])) for use in uses)


def reasons():
    package = Path(fv.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    raised = re.findall(r'(?:Decline|BackendError|BuildError)\(\s*"(\w+)"', source)
    table = (package.parent / "docs" / "backends.md").read_text().partition("## Reasons")[2]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    return sorted({*raised, *documented, *re.findall(r'"(\w+_not_found)"', source)})


def _stored(value):
    if isinstance(value, torch.Tensor):
        return {"shape": value.shape, "strides": value.stride(), "dtype": str(value.dtype).partition(".")[2]}
    return [_stored(each) for each in value] if isinstance(value, (list, tuple)) else value


def _samples(op, make):
    """An op's own samples are small, and some configurations take only large calls."""
    if op.name in ("linear", "gated_linear"):
        for m in (4096, 64, 16):
            yield GemmWorkload(m, 4096, 4096, "silu", gated=op.name != "linear").sample(make)
    if op.name == "attention":
        yield from (Sample("", (make(1, 8, 4096, width),) * 3) for width in (64, 128, 256))
    if op.name == "conv2d":
        yield Sample("", (make(8, 64, 56, 56), make(64, 64, 3, 3)))
    if op.name in ("layer_norm", "log_softmax"):
        yield from (Sample("", (make(64, width),)) for width in (1024, 4096, 65536))
    yield from op.samples(make)


def configurations():
    """Calls, each with the names that it takes and that no earlier call on that back end has taken."""
    seen = set()
    for op in OPS.values():
        samples = [
            s for dtype in (torch.float16, torch.float32) for s in _samples(op, tensor_maker(dtype, "meta"))
        ]
        for backend in [each.backend for each in op.implementations if op.name != "mlp"]:
            for sample in samples:
                kwargs = {name: _stored(value) for name, value in sample.kwargs.items()}
                call = {"op": op.name, "backend": backend, "args": _stored(sample.args), "kwargs": kwargs}
                implementation, problem = probes.implementation_and_problem(call)
                if implementation.decline(problem):
                    continue
                # A back end may accept more than it offers, such as attention's splits.
                known = getattr(sys.modules[type(implementation).__module__], "CONFIGS", ())
                offered = dict.fromkeys([*implementation.configs(problem), *known])
                names = [
                    n for n in offered if (op, backend, n) not in seen and implementation.accepts(problem, n)
                ]
                seen.update((op, backend, name) for name in names)
                if names:
                    yield call | {"names": names}


def interface():
    return {
        "signatures": signatures(),
        "results": probes.result_fields(),
        "schemas": schemas(),
        "commands": {
            module: list(dict.fromkeys(command_lines(probes.parser_of(module)))) for module in COMMANDS
        },
        "reasons": reasons(),
        "configurations": list(configurations()),
    }
