"""Runs one drawn call on several ranges of values, and holds each result to the documented guarantees."""

import contextlib
import hashlib
import random
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.triton import launch
from fused_vendor.build import cache
from fused_vendor.build.recipe import Recipe
from fused_vendor.core.device import facts_of
from fused_vendor.core.layouts import Output
from fused_vendor.core.traits import ChecksValues
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.dispatch import bind
from fused_vendor.runtime.torch_ops import fake_results
from fused_vendor.tools import accuracy
from tests.fp8.support import tensor_core_product
from tests.fuzz import attention
from tests.fuzz.calls import Case, draw
from tests.fuzz.fp8 import ALL_OPS, with_quantized
from tests.fuzz.opencl_guards import guarded_buffers
from tests.fuzz.operands import INTEGERS, VALUE_RANGES, Guarded, Operand
from tests.support import assert_same_strides

RANGES_PER_CALL = 4
# Where a result rests on few roundings, luck can favour eager torch. So one that misses a limit is joined by
# more from the same call and range, and they are judged as one batch. A fault stays in the batch.
BATCHES = (1, 8, 64, 256)
BEYOND_LUCK = 16
# The torch back end is eager torch itself, whose fused operators round otherwise than the formula does.
TORCH_SLACK = 2


@dataclass
class Outcome:
    case: Case
    call: str = ""
    calls: int = 0  # that were judged, not counting those that only enlarged a batch
    batched: int = 0  # how many of those passed only as a batch
    kernels: set = field(default_factory=set)
    failure: str | None = None
    lost_context: bool = False


class Watch:
    """Gives every kernel guarded outputs that are full of NaN, and notes which kernels there are."""

    def __init__(self, device, kernels):
        self.device, self.kernels, self.outputs = device, kernels, []

    def allocate(self, output):
        return self.allocate_strided(tuple(output.shape), output.strides, output.dtype)

    def allocate_strided(self, shape, strides, dtype):
        operand = Operand(shape, dtype, strides=strides)
        self.outputs.append(Guarded(operand, self.device, is_output=True))
        return self.outputs[-1].tensor

    @contextlib.contextmanager
    def installed(self):
        real_bind, real_launcher = launch.bind, build.launcher

        def bind(call, device):
            digest = hashlib.sha256(repr((call.signature(), call.options)).encode()).hexdigest()
            self.kernels.add(f"{call.kernel}-{digest[:12]}")
            return real_bind(call, device)

        def launcher(spec, params, *, inputs, outputs, **options):
            self.kernels.add(spec.name)
            run = real_launcher(spec, params, inputs=inputs, outputs=outputs, **options)

            def guarded(*given):
                missing = list(outputs.values())[len(given) - len(inputs) :]
                shapes = [
                    (*given[0].shape[:-1], *shape[1:]) if ... in shape else shape for shape, _ in missing
                ]
                orders = [options.get("order") or None, *[None] * len(outputs)][len(given) - len(inputs) :]
                fresh = [
                    self.allocate(Output(shape, each[1], order))
                    for shape, each, order in zip(shapes, missing, orders, strict=False)
                ]
                return run(*given, *fresh)

            return guarded

        with (
            mock.patch.object(launch, "bind", bind),
            mock.patch.object(launch, "_allocator", lambda _: self.allocate_strided),
            mock.patch.object(build, "launcher", launcher),
            guarded_buffers(self.kernels),
        ):
            plan_cache.forget_plans()
            try:
                yield
            finally:
                plan_cache.forget_plans()


@contextlib.contextmanager
def tf32_allowed(allowed):
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


class Trial:
    def __init__(self, call, device, watch):
        self.call, self.op, self.watch, self.inputs = call, ALL_OPS[call.case.op], watch, []
        self.generator = torch.Generator(device).manual_seed(call.case.number)
        self.rng = random.Random(call.case.number)

        def guarded(operand):
            self.inputs.append(Guarded(operand, device))
            return self.inputs[-1].tensor

        self.arguments = with_quantized(tree_map_only(Operand, guarded, call.arguments))
        self.out = Guarded(call.out, device, is_output=True) if isinstance(call.out, Operand) else None
        if call.out == "residual":
            self.out = next(each for each in self.inputs if each.tensor is self.arguments["residual"])

    def fill(self, value_range):
        """Returns whether the op takes the values."""
        indices = [each for each in self.inputs if each.tensor.dtype in (torch.int32, torch.int64)]
        indices = [each for each in indices if each.operand.domain == "real"]
        for each in self.inputs:
            if each not in indices:
                each.fill(each.operand.values(value_range, each is self.inputs[0], self.generator))
        if "cu_seqlens_q" in self.arguments:
            for each in indices:
                name = next(name for name, tensor in self.arguments.items() if tensor is each.tensor)
                each.fill(attention.draw_integers(name, self.arguments, self.rng))
            return True
        tensors, options = bind(self.op, **self.arguments)
        check_values = isinstance(self.op, ChecksValues) and self.op.value_check(options)
        # Only the op knows how far its indices may go, so they shrink until it agrees.
        bounds = (4000, 500, 60, 12, 4, 1)[self.rng.randrange(4) :]
        if "expert_ids" in self.arguments:  # any id is valid, but only those of experts reach the products
            bounds = (self.rng.choice([2, *[len(tensors[1]) + 2] * 3]),)
        for bound in bounds:
            for each in indices:
                count = each.tensor.numel()
                values = torch.randperm(
                    max(bound, count), generator=self.generator, device=self.generator.device
                )
                each.fill(values[:count].view(each.tensor.shape) % bound - int(check_values is None))
            with contextlib.suppress(ValueError):
                if check_values:
                    check_values(*tensors)
                return True
        return False

    def expected(self):
        """The exact results and eager torch's, or None if these values overflow the dtype."""
        tensors, options = bind(self.op, **self.arguments)
        exact = accuracy.as_tuple(accuracy.in_fp64(self.op.reference, (*tensors, *options)))
        # On odd layouts eager torch rounds more often. That is no excuse for our kernels.
        if self.call.case.backend not in ("auto", "torch"):
            tensors = [each if each is None else each.clone() for each in tensors]
        if self.call.tf32:  # eager torch may make no use of the permission
            tensors = [_in_tf32(each) for each in tensors]
        eager = accuracy.as_tuple(self.op.reference(*tensors, *options))
        on_tensor_cores = self.call.case.backend != "torch" and facts_of(eager[0].device).is_hopper
        if self.op.format and self.op.takes_quantized_x and on_tensor_cores:
            eager = (self.worse_of_fp8_sums(exact[0], eager[0], (*tensors, *options)),)
        fits = all((2 * each.double()).to(each.dtype).isfinite().all() for each in eager)
        return (exact, eager) if fits and all(each.isfinite().all() for each in exact) else None

    def worse_of_fp8_sums(self, exact, emulated, arguments):
        """An FP8 op may let the tensor cores sum one step of K, and no more."""
        torchs = self.op.formula(tensor_core_product, *arguments)
        return max(emulated, torchs, key=lambda each: float((each - exact).norm()))

    def run(self):
        """The results. It asserts the guarantees other than accuracy."""
        case, before = self.call.case, [each.buffer.clone() for each in self.inputs]
        options = {"backend": case.backend, "config": self.call.config}
        options |= {"out": self.out.tensor} if self.out else {}
        runs = []
        for _ in range(2):
            self.watch.outputs.clear()
            run = fv.explain(self.op.function, **self.arguments, **options)
            assert case.backend in ("auto", run.backend), f"it ran on {run.backend}"
            runs.append([each.clone() for each in accuracy.as_tuple(run.output)])
            written = [*self.watch.outputs, *filter(None, [self.out])]
            assert all(each.guards_are_intact() for each in written), "it wrote outside a result"
            for each, old in zip(self.inputs, before, strict=True):
                assert each is self.out or _same_bits(each.buffer, old), "it changed an input"
                each.buffer.copy_(old)
        assert all(map(_same_bits, *runs)), "a second run gave other bits"
        if not self.out:
            tensors, options = bind(self.op, **self.arguments)
            traced = [each if each is None else _as_meta(each) for each in tensors]
            assert_same_strides(run.output, fake_results(self.op, *traced, *options))
        return runs[0]

    def judge(self, value_range):
        """The size of the batch that passed, or 0 if there are no fit values in this range."""
        batch, dtype = [], getattr(self.arguments.get("x"), "dtype", self.inputs[0].tensor.dtype)
        for size in BATCHES:
            for _ in range(size - len(batch)):
                if self.fill(value_range) and (expected := self.expected()):
                    results = self.run()
                    assert [each.shape for each in results] == [each.shape for each in expected[0]], (
                        "wrong shapes"
                    )
                    batch.append((*expected, results))
            if not batch:
                return 0
            exact, eager, results = (
                [*map(torch.stack, zip(*part, strict=True))] for part in zip(*batch, strict=True)
            )
            yardsticks = [accuracy.Yardstick(*pair, dtype) for pair in zip(exact, eager, strict=True)]
            pairs = list(zip(yardsticks, results, strict=True))
            slack = TORCH_SLACK if self.call.case.backend == "torch" else 1
            violation = next(filter(None, [each.violation(result, slack) for each, result in pairs]), None)
            if violation is None:
                return size
            is_gross = size > 1 and any(each.violation(result, BEYOND_LUCK) for each, result in pairs)
            if is_gross or results[0].numel() > 2**21:
                break
        raise AssertionError(f"on {value_range} values, {violation}")


def _as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _in_tf32(tensor):
    if tensor is None or tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) & -(2**13)).view(torch.float32)


def _same_bits(a, b):
    return torch.equal(*[each.view(INTEGERS[each.element_size()]) for each in (a, b)])


def _needs_slow_build(call):
    specs = [spec for each, problem, config in call.stages for spec in each.builds(problem, config)]
    return any(
        "cutlass" in spec.needs and not cache.library_path(Recipe.of(spec)).is_file() for spec in specs
    )


def run_case(case, device, build_cutlass=False):
    outcome, device = (
        Outcome(case),
        torch.empty(0, device="cpu" if case.backend == "opencl" else device).device,
    )
    watch = Watch(device, outcome.kernels)
    try:
        call = draw(case, facts_of(device))
        outcome.call = str(call)
        if not build_cutlass and _needs_slow_build(call):
            return outcome
        with watch.installed(), tf32_allowed(call.tf32), torch.no_grad():
            trial = Trial(call, device, watch)
            for value_range in ("usual", *trial.rng.sample(VALUE_RANGES[1:], RANGES_PER_CALL - 1)):
                size = trial.judge(value_range)
                outcome.calls += size > 0
                outcome.batched += size > 1
    except Exception as error:
        # A pinned rank of cuBLASLt's algorithms may not exist, which only a GPU can tell.
        if getattr(error, "reason", None) != "no_algorithm":
            outcome.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
            outcome.lost_context = not isinstance(error, AssertionError)
    return outcome
