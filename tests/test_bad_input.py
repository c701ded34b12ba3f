"""Mistakes raise before any launch, and name the argument."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.op import OPS
from tests.support import GPU, SHAPED_OPS

FEATURE_OPS = {name: op for name, op in OPS.items() if name not in SHAPED_OPS}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
every_tensor = pytest.mark.parametrize(
    ("op", "name"),
    [
        pytest.param(op, name, id=f"{op.name}-{name}")
        for op in FEATURE_OPS.values()
        for name in op.tensor_names
    ],
)
every_op = pytest.mark.parametrize("op", FEATURE_OPS.values(), ids=FEATURE_OPS)


def good_arguments(op, device="cpu"):
    def make(name):
        is_vector = (
            "bias" in name or name in ("b1", "b2", "output_scale") or ("norm" in op.name and name == "weight")
        )
        return torch.ones((8,) if is_vector else (8, 8), device=device, dtype=torch.float16)

    return {name: make(name) for name in op.tensor_names} | (
        {"activation": "gelu"} if op.name == "bias_act" else {}
    )


@devices
@every_tensor
def test_a_wrong_type_or_dtype(op, name, device):
    arguments = good_arguments(op, device)
    op.function(**arguments)
    for wrong, message in [
        (arguments[name].long(), "have dtype .* got int64"),
        ([1.0], "be a tensor, got list"),
    ]:
        with pytest.raises(TypeError, match=f"^{name} must {message}"):
            op.function(**arguments | {name: wrong})
    with pytest.raises(TypeError, match=f"^{name} must be a dense tensor"):
        op.function(**arguments | {name: arguments[name].to_sparse()})


@devices
@every_tensor
def test_a_wrong_shape_or_device(op, name, device):
    arguments = good_arguments(op, device)
    op.function(**arguments)
    if name == "x":
        takes_scalars = op.name in ("bias_act", "masked_softmax", "log_softmax")
        if not takes_scalars:
            with pytest.raises(ValueError, match=r"^x must have at least one dimension"):
                op.function(**arguments | {"x": arguments["x"][0, 0]})
        return
    with pytest.raises(ValueError, match=rf"^{name} must .*8\], got \[.*7\]"):
        op.function(**arguments | {name: arguments[name][..., :7]})
    elsewhere = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^{name} must be on {device}.*, got {elsewhere}"):
        op.function(**arguments | {name: arguments[name].to(elsewhere)})


@every_op
def test_a_wrong_option(op):
    arguments = good_arguments(op)
    op.function(**arguments)
    wrong = {
        "activation": ["swish", torch.relu, ["gelu"]],
        "eps": [-1.0, float("nan"), "small", torch.ones(2)],
        "scale": [float("inf"), None],
        "backend": ["cuda", None, ["auto"]],
        "config": ["fastest", 3],
    }
    for name in [*[entry.split()[-1] for entry in op.option_schema], "backend", "config"]:
        for value in wrong[name]:
            with pytest.raises((TypeError, ValueError), match=f"^{name} "):
                op.function(**arguments | {name: value})


@devices
@pytest.mark.parametrize("autocast", [False, True])
def test_a_bad_out_is_left_untouched(device, autocast):
    buffer = torch.randn(40, 16, device=device).half()
    x, weight, residual, spare = buffer[:8], buffer[8:24], buffer[24:32], buffer[32:]
    before = buffer.clone()
    fv.linear(x, weight, residual=residual, out=torch.empty_like(spare))
    for out, error, message in [
        (x, ValueError, "out must not overlap x"),
        (weight[4:12], ValueError, "out must not overlap weight"),
        (buffer[28:36], ValueError, "out must not overlap residual, unless"),
        (spare[:1].expand(8, 16), ValueError, "out must not overlap itself"),
        (spare[:7], ValueError, r"out must have shape \[8, 16\], got \[7, 16\]"),
        (spare.float(), TypeError, "out must have dtype float16, got float32"),
        (3, TypeError, "out must be a tensor"),
    ]:
        with pytest.raises(error, match=message), torch.autocast(device, torch.float16, autocast):
            fv.linear(x, weight, residual=residual, out=out)
    assert torch.equal(buffer, before)


def test_out_may_be_other_columns_of_xs_buffer():
    buffer, weight = torch.randn(8, 32), torch.randn(16, 16)
    x, out = buffer.chunk(2, -1)
    expected = x @ weight.T
    torch.testing.assert_close(fv.linear(x, weight, out=out), expected)


def test_a_named_back_end_is_checked_for_an_empty_result_too():
    with pytest.raises(fv.BackendError):
        fv.linear(torch.ones(0, 8), torch.ones(8, 8), backend="cutlass")


def test_explain_takes_ops_only():
    with pytest.raises(TypeError, match="function must be an op"):
        fv.explain(torch.relu, torch.ones(2))
