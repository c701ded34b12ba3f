"""A few cases of every op on every back end, and proof that the fuzzer sees planted faults."""

import itertools
from dataclasses import replace

import pytest
import torch

from fused_vendor.backends.triton.calls import Integer
from fused_vendor.core.device import missing_gpu
from fused_vendor.core.op import OPS
from fused_vendor.core.schemes import SCHEMES
from tests.fuzz.arguments import operands_in
from tests.fuzz.calls import Case, backends_of, draw
from tests.fuzz.fp8 import ALL_OPS
from tests.fuzz.trial import run_case
from tests.support import GPU, H100, run_python

TRITON_DEVICE = "cpu" if missing_gpu() else GPU


def pairs():
    for op in ALL_OPS.values():
        for backend in backends_of(op):
            if backend == "opencl":
                yield pytest.param(op.name, backend, "cpu", marks=pytest.mark.opencl)
            else:
                yield pytest.param(op.name, backend, GPU, marks=pytest.mark.gpu)
        yield op.name, "torch", "cpu"
        if missing_gpu():
            yield op.name, "triton", "cpu"


def case_count(backend):
    """A variant of CUTLASS takes a minute to build, and an OpenCL kernel seconds."""
    return 1 if backend in ("cutlass", "opencl") else 2


@pytest.mark.parametrize(("op", "backend", "device"), list(pairs()))
def test_random_calls(op, backend, device):
    is_shared = op.startswith(("int4", "mxfp4")) or "extended" in op  # several of these run each kernel
    count = 1 if is_shared and device == "cpu" else case_count(backend)
    outcomes = (run_case(Case(op, backend, number), device, build_cutlass=True) for number in range(10))
    if is_shared and backend == "triton":  # a case may have an empty result
        outcomes = (each for each in outcomes if each.kernels or each.failure)
    # A case can have no valid values, as with more distinct ids than tiles.
    outcomes = list(itertools.islice((each for each in outcomes if each.calls or each.failure), count))
    assert not [f"{each.case}  # {each.failure}; {each.call}" for each in outcomes if each.failure]
    assert len(outcomes) == count
    assert backend in ("auto", "torch") or any(each.kernels for each in outcomes)


def test_draws_repeat_and_between_them_use_every_argument_and_config():
    calls = [draw(Case("linear", "triton", number), H100) for number in range(60)]
    assert str(calls[7]) == str(draw(Case("linear", "triton", 7), H100))
    for name in ("bias", "activation", "output_scale", "residual"):
        assert {call.arguments[name] is None for call in calls} == {True, False}
    assert len({call.config for call in calls}) >= 5
    assert len({call.arguments["x"].dtype for call in calls}) == 3
    assert any(call.out for call in calls)
    operands = [each for call in calls for each in operands_in(call.arguments)]
    assert any(each.offset for each in operands) and any(0 in each.strides for each in operands)


def test_fp8_draws_cover_the_schemes_and_reach_cutlass():
    calls = [draw(Case("fp8_linear", "triton", number), H100) for number in range(120)]
    problems = [problem for call in calls for _, problem, _ in call.stages]
    assert {each.weight_scheme for each in problems} == set(SCHEMES)
    assert {each.x_scale is None for each in problems} == {True, False}
    assert any(draw(Case("fp8_linear", "cutlass", number), H100).stages for number in range(5))


def failures(op, backend, device):
    return " ".join(str(run_case(Case(op, backend, number), device).failure) for number in range(3))


def reading_past_the_end(x):
    return x.log_softmax(-1) + 0 * x.as_strided((), (), x.storage_offset() - 1)


def changing_its_input(x):
    result = x.log_softmax(-1)
    x[(0,) * x.dim()] = 77
    return result


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (lambda x: x.log_softmax(-1) * 1.01, "worst element is off"),
        (reading_past_the_end, "off by inf"),
        (changing_its_input, "changed an input"),
        (lambda x: x.log_softmax(-1) + torch.rand(()), "other bits"),
    ],
)
def test_a_planted_fault_is_found(faulty, message, monkeypatch):
    monkeypatch.setattr("fused_vendor.core.traits.in_torch", lambda _: faulty)
    assert message in failures("log_softmax", "torch", "cpu")


@pytest.mark.parametrize(("rows", "message"), [(1, "wrote outside a result"), (-1, "off by inf")])
def test_a_kernel_that_writes_a_row_too_many_or_too_few_is_found(rows, message, monkeypatch):
    triton = OPS["log_softmax"].implementation("triton")
    real = triton.kernel_calls

    def kernel_calls(problem, config):
        (call,) = real(problem, config)
        return [replace(call, scalars=call.scalars | {"row_count": Integer(problem.rows + rows, bits=32)})]

    monkeypatch.setattr(triton, "kernel_calls", kernel_calls)
    monkeypatch.setattr("tests.fuzz.operands.MARGIN", 2**17)
    assert message in failures("log_softmax", "triton", TRITON_DEVICE)


@pytest.mark.opencl
@pytest.mark.parametrize(("more", "message"), [(1, "wrote outside a result"), (-1, "off by inf")])
def test_an_opencl_kernel_that_writes_too_much_or_too_little_is_found(more, message, monkeypatch):
    opencl = OPS["max_pool2d"].implementation("opencl")
    real = opencl.kernel_call

    def kernel_call(problem, config):
        call = real(problem, config)
        windows, count, *others = call.scalars
        return replace(call, groups=call.groups + 1, scalars=(windows, count + more, *others))

    monkeypatch.setattr(opencl, "kernel_call", kernel_call)
    assert message in failures("max_pool2d", "opencl", "cpu")


def test_a_cases_line_runs_it_again():
    report = run_python(*str(Case("bias_act", "triton", 5)).split()[1:]).stdout
    assert [cell.strip() for cell in report.splitlines()[-1].split("|")[1:-1]] == [
        "triton",
        "1",
        "4",
        "0",
        "1",
        "0",
    ]
