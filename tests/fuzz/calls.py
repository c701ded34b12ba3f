"""Turns a case's number into one call: arguments, layouts, dtype and configuration. It needs no GPU."""

import functools
import inspect
import random
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from fused_vendor.core.aliasing import may_overlap_itself
from fused_vendor.core.op import rewritten
from fused_vendor.core.traits import stages_of
from fused_vendor.runtime.planning import rewrites_of
from tests.fuzz.arguments import Limits, Walk, bind_meta
from tests.fuzz.fp8 import ALL_OPS, in_format
from tests.fuzz.operands import Operand

ON_A_GPU = Limits(elements=2**21, flops=2**32)
ON_A_CPU = Limits(elements=2**13, flops=2**21)  # Triton's interpreter is slow
ON_OPENCL = Limits(elements=2**17, flops=2**25)  # the reference runs on the CPU
PROGRAMS_ON_A_CPU = 10
ATTEMPTS = 200


@dataclass(frozen=True)
class Case:
    """All that is needed to draw a call again, on the same kind of device."""

    op: str
    backend: str
    number: int

    def __str__(self):
        return f"python -m tests.fuzz --op {self.op} --backend {self.backend} --case {self.number}"


@dataclass(frozen=True)
class Call:
    case: Case
    arguments: dict
    config: str | None
    tf32: bool
    stages: list  # (implementation, problem, configuration) for each kernel choice that is ours to make
    out: Operand | str | None = None  # "residual" for a call in place

    def __str__(self):
        extras = {"out": self.out, "config": self.config, "tf32": self.tf32 or None}
        shown = [f"{name}={each!r}" for name, each in (self.arguments | extras).items() if each is not None]
        return f"{self.case.op}({', '.join(shown)})"


def backends_of(op):
    return [*[each.backend for each in op.implementations], "auto", "torch"]


def draw(case, device):
    """A call that the case's back end takes on `device`, which is a DeviceFacts."""
    op, rng = ALL_OPS[case.op], random.Random(str(case))
    # The interpreter gets bfloat16 wrong.
    dtypes = [torch.float16, torch.float16, torch.float32] + [torch.bfloat16] * 2 * (device.kind != "cpu")
    limits = ON_OPENCL if case.backend == "opencl" else ON_A_CPU if device.kind == "cpu" else ON_A_GPU
    for _ in range(ATTEMPTS):
        dtype = rng.choice(dtypes)
        aligned = rng.random() < (0.8 if case.backend in ("native", "cutlass") else 0.35)
        walked = Walk(op, dtype, rng, limits, aligned).run()
        if walked is None:
            continue
        # Most real calls have dense operands, and no pinned configuration.
        is_ordinary = rng.random() < 0.3
        lay_out = (
            Operand.dense if is_ordinary else functools.partial(Operand.laid_out, rng=rng, aligned=aligned)
        )
        given = in_format(op, walked[0], rng, case.backend)
        arguments = tree_map_only(Operand, lay_out, given)
        out = _draw_out(op, arguments, walked[1][0], rng, aligned)
        tf32 = dtype == torch.float32 and device.kind == "cuda" and rng.random() < 0.2
        stages = _stages(op, case.backend, arguments, out, device)
        if stages is None:
            continue
        is_pinned = bool(stages) and not is_ordinary and rng.random() < 0.9
        stages = [
            (each, problem, rng.choice(each.configs(problem)) if is_pinned else each.default_config(problem))
            for each, problem in stages
        ]
        if device.kind == "cpu" and case.backend == "triton" and _programs(stages) > PROGRAMS_ON_A_CPU:
            continue
        config = "+".join(config for *_, config in stages) if is_pinned else None
        return Call(case, arguments, config, tf32, stages, out)
    raise RuntimeError(f"{case.backend} took none of {ATTEMPTS} random calls of {case.op}")


def _programs(stages):
    return sum(call.programs for triton, *choice in stages for call in triton.kernel_calls(*choice))


def _draw_out(op, arguments, result, rng, aligned):
    if "out" not in inspect.signature(op.function).parameters or rng.random() < 0.5:
        return None
    out, residual = (
        Operand(tuple(result.shape), result.dtype).laid_out(rng, aligned),
        arguments.get("residual"),
    )
    is_in_place = (
        residual and (residual.shape, residual.dtype) == (out.shape, out.dtype) and rng.random() < 0.4
    )
    if may_overlap_itself((residual if is_in_place else out).meta()):
        return None
    return "residual" if is_in_place else out


def _stages(op, backend, arguments, out, device):
    """Each implementation with its problem, or None if one declines."""
    if op.implementation(backend) is None:
        return []
    tensors, options = bind_meta(op, arguments)
    if 0 in op.result_shape(*tensors, *options):
        return []
    out = arguments[out] if isinstance(out, str) else out
    if out is not None and len(out.shape) > 2:  # it may be filled through a copy
        try:
            out.meta().view(-1, out.shape[-1])
        except RuntimeError:
            out = None
    tensors = rewritten(tensors, rewrites_of(op, tensors, options))
    problem = op.describe(device, (*tensors, out.meta()) if out else tensors, options)
    stages = [(each.implementation(backend), part) for each, part in stages_of(op, problem)]
    return None if any(each.decline(part) for each, part in stages) else stages
