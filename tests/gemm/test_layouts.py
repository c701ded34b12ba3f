"""Shapes, strides and alignments."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import fused_vendor as fv
from fused_vendor.core.activations import ACTIVATIONS
from tests.support import GPU, RESTRIDES, Target, on_gemm_targets, shifted

UNALIGNED = {"native": "unaligned", "cutlass": "unaligned"}
CUTLASS_UNALIGNED = {"cutlass": "unaligned"}
OPERANDS = ("x", "weight", "bias", "output_scale", "residual", "out")
both_kernels = pytest.mark.parametrize("m", [24, 600])


def operands(target, m, n, k, scale=False):
    tensors = {
        "x": target.make(m, k),
        "weight": target.make(n, k, scale=max(k, 1) ** -0.5),
        "bias": target.make(n),
        "residual": target.make(m, n),
    }
    return tensors | (
        {"output_scale": target.make(n), "out": target.full((m, n), torch.nan)} if scale else {}
    )


@on_gemm_targets(opencl=True)
@both_kernels
@pytest.mark.parametrize("name", OPERANDS)
def test_one_operand_starts_inside_its_buffer(target, m, name):
    tensors = operands(target, m, 72, 64, scale=True)
    target.check(fv.linear, **tensors)
    for elements in (1, 2, 4):
        moved = tensors | {name: shifted(tensors[name], elements)}
        target.check_or_decline(
            UNALIGNED if name in ("x", "weight") else CUTLASS_UNALIGNED, fv.linear, **moved
        )


def check_with_guards(target, m, n, k):
    guarded = target.full((m + 2, n + 16), 7)
    out = guarded[1:-1, 8:-8]
    reasons = UNALIGNED if k % 8 and (m, n) != (1, 1) else CUTLASS_UNALIGNED if n % 8 else {}
    if 1 in (n, k):
        reasons = reasons | {"cublaslt": "unsupported_shape"}
    target.check_or_decline(reasons, fv.linear, **operands(target, m, n, k), activation="gelu", out=out)
    out.fill_(7)
    assert (guarded == 7).all()


@on_gemm_targets((torch.bfloat16, torch.float32), opencl=True)
@pytest.mark.parametrize(
    "shape", [(1, 105, 107), (7, 50257, 768), (300, 769, 72), (130, 3584, 8), (9, 8, 769)]
)
def test_awkward_shapes_stay_inside_out(target, shape):
    m, n, k = shape
    check_with_guards(target, m, n % 4096 if target.device == "cpu" else n, k)


@on_gemm_targets(opencl=True)
@both_kernels
def test_every_small_width_stays_inside_out(target, m):
    for width in range(1, 131, 13 if target.device == "cpu" else 1):
        check_with_guards(target, m, width, 64)
        check_with_guards(target, m, 16, width)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n", "k", "restrides", "copied"),
    [
        (2048, 1001, {}, "x, weight"),
        (2047, 1000, {"weight": "transposed"}, "weight"),
        (2048, 1000, {"x": "shifted", "weight": "transposed"}, "x"),
        (2048, 1000, {"x": "expanded", "weight": "stepped"}, "x, weight"),
        (2047, 1001, {"x": "transposed", "weight": "transposed"}, "x, weight"),
    ],
)
def test_native_copies_large_unaligned_operands(n, k, restrides, copied):
    target = Target("native", GPU, torch.bfloat16)
    tensors = operands(target, 2048, n, k)
    tensors |= {name: RESTRIDES[restride](tensors[name]) for name, restride in restrides.items()}
    target.check(fv.linear, **tensors, activation="gelu")
    meta = fv.explain(fv.linear, **tensors).meta
    assert (meta["note"], meta["launches"]) == (f"aligned copies are made of {copied}", 2)
    x, weight = tensors["x"].unflatten(0, (2, -1)), tensors["weight"]
    target.check(fv.gated_linear, x, weight, -weight)
    target.check(fv.gated_linear, x, weight, (-weight).contiguous())
    target.check(fv.mlp, x, weight, target.make(1024, n, scale=n**-0.5))


def declines_for(name, restride):
    if restride in ("dense", "sliced") or (
        name in ("bias", "output_scale") and restride in ("transposed", "odd_rows")
    ):
        return {}
    if name not in ("x", "weight"):
        return (
            {"cutlass": "unsupported_broadcast"}
            if (name, restride) == ("residual", "expanded")
            else CUTLASS_UNALIGNED
        )
    if (name, restride) == ("weight", "transposed"):
        return {}
    return UNALIGNED | ({"cublaslt": "unsupported_strides"} if restride in ("stepped", "expanded") else {})


@on_gemm_targets(opencl=True)
@both_kernels
@pytest.mark.parametrize("name", OPERANDS)
def test_one_operand_is_strided(target, m, name):
    tensors = operands(target, m, 72, 64, scale=True)
    for restride in RESTRIDES:
        if (name, restride) != ("out", "expanded"):
            changed = tensors | {name: RESTRIDES[restride](tensors[name])}
            target.check_or_decline(declines_for(name, restride), fv.linear, **changed)


@on_gemm_targets(opencl=True)
@pytest.mark.parametrize(
    "shape", [(), (72,), (5, 1), (4, 1, 1, 72), (3, 1, 72), (4, 1, 5, 72), (1, 3, 5, 1)], ids=str
)
@pytest.mark.parametrize("name", ["output_scale", "residual"])
def test_any_broadcast(target, name, shape):
    x, weight = target.make(4, 3, 5, 64), target.make(72, 64, scale=0.1)
    tensors = {
        "output_scale": target.make(72),
        "residual": target.make(4, 3, 5, 72),
        name: target.make(*shape),
    }
    try:
        target.check(fv.linear, x, weight, **tensors)
    except fv.BackendError as error:
        assert target.backend == "cutlass"
        assert error.reason in ("unaligned", "unsupported_broadcast")


@on_gemm_targets(opencl=True)
@pytest.mark.parametrize("rows", [7, 333])
@pytest.mark.parametrize("residual_dtype", [None, torch.float32])
def test_a_gate_per_batch_with_tiles_across_batches(target, rows, residual_dtype):
    x, weight = target.make(5, rows, 64), target.make(200, 64, scale=0.1)
    gate = target.make(5, 1, 6 * 200).chunk(6, -1)[2]
    target.check(
        fv.linear, x, weight, output_scale=gate, residual=target.make(5, rows, 200).to(residual_dtype)
    )


@on_gemm_targets(opencl=True)
@both_kernels
@pytest.mark.parametrize("k", [3, 1001])
def test_an_odd_k_in_aligned_rows(target, m, k):
    x, weights = target.make(m, 1008)[:, :k], target.make(1008, 1008, scale=k**-0.5)
    for weight in (weights[:72, :k], weights[:k, :72].T):
        target.check_or_decline(CUTLASS_UNALIGNED, fv.linear, x, weight)


@on_gemm_targets(backends=["triton"], opencl=True)
def test_an_mlp_with_no_hidden_features_gives_its_bias(target):
    bias = target.make(32)
    result = target.run(fv.mlp, target.make(4, 64), target.make(0, 64), target.make(32, 0), None, bias)
    assert torch.equal(result, bias.expand(4, 32))


@on_gemm_targets(opencl=True)
def test_leading_dimensions_that_do_not_merge(target):
    x, weight = target.make(6, 5, 64).transpose(0, 1), target.make(72, 64, scale=0.1)
    out = target.full((6, 5, 72), torch.nan).transpose(0, 1)
    assert target.check(fv.linear, x, weight, out=out) is out
    assert fv.explain(fv.linear, x, weight, out=out, backend=target.backend).meta["launches"] == 3


@on_gemm_targets(opencl=True)
def test_empty_dimensions(target):
    for m, n in [(0, 8), (8, 0), (0, 0)]:
        assert target.check(fv.linear, **operands(target, m, n, 16)).shape == (m, n)
    reasons = dict.fromkeys(("native", "cutlass", "cublaslt"), "empty_reduction")
    target.check_or_decline(reasons, fv.linear, **operands(target, 20, 24, 0), activation="gelu")


@on_gemm_targets((torch.bfloat16, torch.float32), opencl=True)
@both_kernels
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh"])
def test_out_may_be_the_residual_on_a_first_call(target, m, activation, cold_plans):
    tensors = operands(target, m, 136, 64)
    expected = target.check(fv.linear, **tensors, activation=activation)
    result = target.check(fv.linear, **tensors, activation=activation, out=tensors["residual"])
    assert result is tensors["residual"]
    # In place, cuBLASLt takes a kernel that rounds before it adds, as eager torch does.
    assert torch.equal(result, expected) or (target.backend, activation) == ("cublaslt", None)


@on_gemm_targets((torch.bfloat16,), opencl=True)
@both_kernels
def test_out_may_be_an_fp32_residual(target, m):
    tensors = operands(target, m, 136, 64)
    tensors["residual"] = tensors["residual"].float()
    assert (
        target.check(fv.linear, **tensors, activation="gelu", out=tensors["residual"]) is tensors["residual"]
    )


@on_gemm_targets(interpreted=False)
@pytest.mark.large
@pytest.mark.parametrize(("m", "width"), [(524304, 4096), (2**23 + 16, 256)])
def test_over_two_billion_elements(target, m, width):
    # Small integers make the sums exact, whichever kernel each size gets.
    x = torch.empty(m, width, device=target.device, dtype=target.dtype).random_(-1, 2)
    weight = torch.empty(width, width, device=target.device, dtype=target.dtype).random_(-1, 2)
    last = target.run(fv.linear, x, weight, activation="relu", residual=x)[-16:]
    assert torch.equal(last, target.check(fv.linear, x[-16:], weight, activation="relu", residual=x[-16:]))


@on_gemm_targets(interpreted=False)
def test_more_than_65535_batches(target):
    x, weight = target.make(70000, 2, 64), target.make(64, 64, scale=0.1)
    target.check(fv.linear, x, weight, output_scale=target.make(70000, 1, 64), residual=x)


@on_gemm_targets((torch.float16,), opencl=True)
@hypothesis.settings(derandomize=True, deadline=None, max_examples=30, database=None)
@hypothesis.given(data=st.data())
def test_random_shapes_and_strides(target, data):
    m = data.draw(st.integers(1, 700))
    n, k = (data.draw(st.integers(1, 30)) * data.draw(st.sampled_from([8, 8, 8, 1])) for _ in range(2))
    tensors = operands(target, m, n, k)
    name, restride = (
        data.draw(st.sampled_from(sorted(tensors))),
        data.draw(st.sampled_from(sorted(RESTRIDES))),
    )
    tensors[name] = RESTRIDES[restride](tensors[name])
    # Each activation would be another CUTLASS build.
    activation = "gelu" if target.backend == "cutlass" else data.draw(st.sampled_from(ACTIVATIONS))
    try:
        target.check(fv.linear, **tensors, activation=activation)
    except fv.BackendError as error:
        assert target.backend not in ("triton", "opencl")
        assert error.reason in (
            "unaligned",
            "unsupported_strides",
            "unsupported_broadcast",
            "unsupported_shape",
        )
        assert n % 8 or k % 8 or restride not in ("dense", "sliced")
