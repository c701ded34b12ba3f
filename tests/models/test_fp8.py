"""`optimize` on other libraries' FP8 models."""

import copy
import functools

import pytest
import torch
from torch import nn
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.finegrained_fp8 import FP8Embedding, FP8GroupedLinear, FP8Linear

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.integrations.linears import read_linear
from fused_vendor.runtime import dispatch
from tests.fp8.support import relative_error
from tests.models import checkpoints, zoo
from tests.models.checkpoints import float8_parameter
from tests.programs.counting import plans_run
from tests.support import GPU

# Each with the scheme by which its library quantises x.
MODELS = {
    "torchao-row": (checkpoints.by_torchao, "PerRow", "row"),
    "torchao-tensor": (checkpoints.by_torchao, "PerTensor", "tensor"),
    "transformers-block": (checkpoints.by_transformers, "block", "group"),
    "transformers-tensor": (checkpoints.by_transformers, "tensor", "row"),
    "compressed-row": (checkpoints.by_compressed_tensors, "row", "row"),
    "compressed-tensor": (checkpoints.by_compressed_tensors, "tensor", "row"),
}


def emulated(exact, x_scheme):
    """What the library computes in eager, since most of their kernels need a GPU."""

    def forward(wide, x):
        rows = fv.quantize(x.flatten(0, -2), x_scheme).dequantize(torch.float32)
        return wide(rows.view(x.shape)).to(x.dtype)

    model = copy.deepcopy(exact).bfloat16()
    for name, layer in checkpoints.projections(model).items():
        layer.forward = functools.partial(forward, exact.get_submodule(name))
    return model


def stored_addresses(model):
    return {getattr(each, "qdata", each).untyped_storage().data_ptr() for each in model.parameters()}


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_an_fp8_model_runs_on_the_ops_from_its_own_weights(name, device, tmp_path, monkeypatch):
    make, layout, x_scheme = MODELS[name]
    (model, exact), inputs = make(layout, tmp_path, device), zoo.moved(zoo.text(), device)
    addresses, seen, run_plan = stored_addresses(model), [], dispatch._run_plan

    def spy(op, tensors, *rest):
        result, given = run_plan(op, tensors, *rest), dict(zip(op.tensor_names, tensors, strict=True))
        weights = [
            tensor for name, tensor in given.items() if name != "x" and getattr(tensor, "dtype", None) == FP8
        ]
        if weights:
            assert {each.untyped_storage().data_ptr() for each in weights} <= addresses
            assert device == "cpu" or plans[-1].backend != "torch"
            seen.append((op.name, given.get("residual") is not None))
        return result

    monkeypatch.setattr(dispatch, "_run_plan", spy)
    if make is checkpoints.by_compressed_tensors:
        model.ct_decompress_hook.remove()
    with plans_run() as plans:
        report = fv.optimize(model, force=True)
        result, expected = zoo.run(model, inputs), zoo.run(exact, inputs).double()
    assert not report.skipped
    with_residual = ("fp8_linear", True)
    qkv = [("fp8_linear", False)] * 3 if layout == "block" else [("_rms_qkv_linear", False)]
    assert seen == [*qkv, with_residual, ("_rms_fp8_gated_linear", False), with_residual]
    assert stored_addresses(model) == addresses
    of_library = relative_error(zoo.run(emulated(exact, x_scheme), inputs), expected)
    assert relative_error(result, expected) <= 1.1 * of_library < 0.1


@torch.no_grad()
def test_under_compressed_tensors_own_wrappers_the_layers_still_run_on_the_ops(tmp_path, calls):
    (model, exact), inputs = checkpoints.by_compressed_tensors("row", tmp_path, "cpu"), zoo.text()
    fv.optimize(model, force=True)
    assert relative_error(zoo.run(model, inputs), zoo.run(exact, inputs).double()) < 0.1
    # Dynamo can follow only some versions' wrappers, and under the others each layer runs alone.
    joined = ["_rms_qkv_linear", "fp8_linear", "_rms_fp8_gated_linear", "fp8_linear", "linear"]
    assert [op for op, _, _ in calls if "linear" in op] in (joined, ["fp8_linear"] * 7)


@torch.no_grad()
def test_torchaos_own_eager_is_no_more_accurate(tmp_path):
    """Per tensor, which is the one form that it can run on a CPU."""
    (model, exact), inputs = checkpoints.by_torchao("PerTensor", tmp_path, "cpu"), zoo.text()
    eager, expected = zoo.run(model, inputs), zoo.run(exact, inputs).double()
    fv.optimize(model, force=True)
    assert relative_error(zoo.run(model, inputs), expected) <= 1.1 * relative_error(eager, expected)
    fv.restore(model)
    assert torch.equal(zoo.run(model, inputs), eager)


def torchao_layer(granularity="PerRow", **of_x):
    layer = nn.Linear(256, 256, dtype=torch.bfloat16)
    layer.weight = float8_parameter(layer.weight, granularity, **of_x)
    return layer


def filled(layer, scale_name):
    layer.weight.data = torch.randn(layer.weight.shape).to(layer.weight.dtype)
    getattr(layer, scale_name).data.uniform_(0.05, 0.1)
    return layer


def block_layer():
    return filled(FP8Linear(256, 256, (128, 128)), "weight_scale_inv")


class Gated(nn.Module):
    def __init__(self, gate, up, down):
        super().__init__()
        self.gate, self.up, self.down = gate, up, down

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def test_each_library_s_layers_compile_to_one_graph():
    compressed = filled(CompressedTensorsFP8Linear(256, 256), "weight_scale")
    model, x = Gated(torchao_layer(), compressed, block_layer()).eval(), torch.randn(5, 256).bfloat16()
    fv.optimize(model, force=True)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("make_up", [block_layer, lambda: nn.Linear(256, 256, dtype=torch.bfloat16)])
@torch.no_grad()
def test_unlike_gate_and_up_weights_are_multiplied_apart(make_up, calls):
    model, x = Gated(torchao_layer(), make_up(), block_layer()).eval(), torch.randn(5, 256).bfloat16()
    fv.optimize(model, force=True)
    result = model(x)
    assert sorted(op for op, _, _ in calls) == [
        *["fp8_linear"] * 2,
        "fp8_" * (make_up is block_layer) + "linear",
    ]
    assert relative_error(result, Gated.forward(model, x).double()) < 0.05


def test_a_scale_of_one_row_is_not_taken_for_a_blocks():
    layer = filled(CompressedTensorsFP8Linear(256, 2), "weight_scale")
    assert torch.equal(
        read_linear(layer)[0].dequantize(torch.float32), layer.weight.float() * layer.weight_scale.T
    )


def weight_only():
    layer = torchao_layer()
    layer.weight.act_quant_kwargs = None
    return layer


def transposed():
    layer = torchao_layer()
    layer.weight = nn.Parameter(layer.weight.t(), False)
    return layer


def experts():
    return nn.ParameterDict({"gate_up_proj": float8_parameter(torch.randn(2, 16, 16))})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (weight_only, "only its weight"),
        (transposed, "not per tensor or per row"),
        (lambda: torchao_layer(hp_value_ub=10.0), "bounds"),
        (lambda: FP8Linear(256, 256, (64, 64)), "not 128 × 128"),
        (lambda: FP8Linear(256, 256, (130, 130)), "not 128 × 128"),  # its scale has the shape of ours
        (lambda: FP8Linear(256, 256, (128, 128), scale_fmt="ue8m0"), "not float32"),
        (lambda: CompressedTensorsFP8Linear(8, 8).bfloat16(), "not float8_e4m3fn"),
        (lambda: FP8GroupedLinear(128, 256, 2, (128, 128)), "quantised"),
        (lambda: FP8Embedding(8, 8), "quantised"),
        (experts, "quantised"),
    ],
)
def test_other_formats_are_left_alone_and_reported(make, reason):
    model = nn.Sequential(make(), nn.ReLU()).eval()
    report = fv.optimize(model, force=True)
    assert not report.fused and reason in report.skipped["0"]


def test_a_layer_that_is_cast_afterwards_does_not_lose_its_scale(calls):
    layer = filled(CompressedTensorsFP8Linear(16, 16), "weight_scale").eval()
    fv.optimize(layer, force=True)
    with pytest.raises((RuntimeError, ValueError)):  # its own code objects
        layer.bfloat16()(torch.ones(2, 16).bfloat16())
    assert not calls
