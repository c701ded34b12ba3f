"""Quantized under torch.compile, torch.export and autograd."""

import io

import pytest
import torch
from torch import nn

import fused_vendor as fv
from fused_vendor.runtime.dispatch import bind
from tests.fp8.support import FP8_OPS, REFERENCE, random_fp8


def layer(x, w1, w2, bias):
    """It takes records, makes one, and returns one."""
    hidden = fv.gated_linear(fv.quantize(x, "group"), w1, w1, bias)
    hidden = fv.mlp(hidden, w2, fv.Quantized(w1.data, w1.scale), residual=hidden)
    return fv.quantize(fv.linear(hidden, w2, activation="gelu", residual=x), "row")


def operands():
    weights = (
        random_fp8(REFERENCE, "block", 136, 144, size=0.1),
        random_fp8(REFERENCE, "row", 144, 136, size=0.1),
    )
    return *weights, REFERENCE.make(136)


def assert_same(result, expected):
    assert type(result) is fv.Quantized
    torch.testing.assert_close(result.dequantize(), expected.dequantize(), rtol=0, atol=0)


def our_operators(graph):
    return [
        str(node.target).split(".")[1] for node in graph.nodes if str(node.target).startswith("fused_vendor.")
    ]


def test_one_compiled_graph_serves_new_row_counts(cold_plans):
    graphs, rest = [], operands()

    def backend(module, inputs):
        graphs.append(our_operators(module.graph))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows in (3, 17, 130):
        x = REFERENCE.make(rows, 144)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(compiled(x, *rest), layer(x, *rest))
    assert graphs == [["fp8_gated_linear", "fp8_mlp", "fp8_linear"]]


def test_an_exported_program_is_saved_and_takes_new_row_counts():
    class Layer(nn.Module):
        def forward(self, x, w1, w2, bias):
            return layer(x, w1, w2, bias)

    x, rest, sizes = REFERENCE.make(5, 144), operands(), torch.export.ShapesCollection()
    sizes[x] = {0: torch.export.Dim("rows")}
    program = torch.export.export(Layer(), (x, *rest), dynamic_shapes=sizes)
    assert our_operators(program.graph) == ["fp8_gated_linear", "fp8_mlp", "fp8_linear"]
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for rows in (2, 130):
        x = REFERENCE.make(rows, 144)
        assert_same(loaded(x, *rest), layer(x, *rest))


@pytest.mark.parametrize("op", FP8_OPS.values(), ids=FP8_OPS)
def test_the_fake_results_are_the_real_ones(op):
    """opcheck's test of the schema compares inputs with a function that torch lacks for FP8."""
    for sample in list(op.samples(REFERENCE.make))[1:3]:
        tensors, options = bind(op, *sample.args, **sample.kwargs)
        operator = getattr(torch.ops.fused_vendor, op.name)
        checks = ("test_faketensor", "test_autograd_registration")
        results = torch.library.opcheck(operator, (*tensors, *options, "auto", None), test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_gradients_pass_through_the_rounding_of_x():
    x, bias = torch.randn(5, 144, requires_grad=True), torch.randn(144, requires_grad=True)
    weight, seed = random_fp8(REFERENCE, "block", 144, 144), torch.randn(5, 144)
    weight.data.requires_grad_()  # as transformers' FP8 parameters do
    (fv.linear(x, weight, bias) + x).backward(seed)
    torch.testing.assert_close(x.grad, seed @ weight.dequantize(torch.float32) + seed)
    torch.testing.assert_close(bias.grad, seed.sum(0))
    assert weight.data.grad is None
