"""What `uint4`, the example of docs/extending.md, must get for free. test_formats.py runs this."""

import io
import re

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.op import OPS
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker
from tests.compile.support import only_rewritten, rewritten


def weight(*shape, scheme="group", group_size=32):
    return fv.quantize(torch.randn(shape) / 8 + 0.02, scheme, format="uint4", group_size=group_size)


def layers(x, w1, up, w2, gate_up, down, bias):
    ids = torch.arange(2, device=x.device).expand(x.shape[0], 2)
    return (
        fv.linear(x, w1, bias, activation="gelu", output_scale=bias, residual=x[:, :1]),
        fv.gated_linear(x, w1, up, None, bias),
        fv.mlp(x, w1, w2, bias, residual=x),
        fv.moe(x, gate_up, down, ids, x[:, :2], residual=x),
    )


def operands(**how):
    shapes = (72, 160), (72, 160), (160, 72), (3, 96, 160), (3, 160, 48)
    return *[weight(*shape, **how) for shape in shapes], torch.randn(72)


def plain(arguments):
    return [each.dequantize() if type(each) is fv.Quantized else each for each in arguments]


def test_the_values_are_the_codes_less_the_zero_points_times_the_scales():
    data = torch.arange(256, dtype=torch.uint8).view(8, 32)
    scale, zeros = torch.rand(8, 2), torch.arange(16, dtype=torch.uint8).view(8, 2)
    record = fv.Quantized(data, scale, torch.float32, format="uint4", zeros=zeros)
    codes = torch.tensor(
        [[code for byte in row for code in (byte % 16, byte // 16)] for row in data.tolist()]
    )
    assert (record.shape, record.scheme) == ((8, 64), "group")
    steps, offsets = [each.repeat_interleave(32, 1) for each in (scale, zeros)]
    assert torch.equal(record.dequantize(), (codes - offsets) * steps)
    assert torch.equal(fv.Quantized(data, scale, torch.float32, format="uint4").dequantize(), codes * steps)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_rounding_is_off_by_half_a_step(group_size):
    values = torch.randn(3, 7, 200) + 1
    record = fv.quantize(values, "group", format="uint4", group_size=group_size)
    steps = record.scale.repeat_interleave(group_size, -1)[..., :200]
    assert ((record.dequantize() - values).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("how", [{}, {"group_size": 128}, {"scheme": "row"}], ids=str)
def test_the_ops_and_their_gradients_are_those_of_the_dequantised_weights(how):
    x, rest = torch.randn(5, 160, requires_grad=True), operands(**how)
    for result, expected in zip(layers(x, *rest), layers(x, *plain(rest)), strict=True):
        torch.testing.assert_close(result, expected)
        grads = [torch.autograd.grad(each.sum(), x) for each in (result, expected)]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_the_result_has_the_dtype_of_x():
    x, w, bias = torch.randn(5, 160).half(), weight(72, 160), torch.randn(5, 72).half()
    expected = F.linear(x.float(), w.dequantize()).half() + bias
    assert torch.equal(fv.linear(x, w, bias), expected)
    assert torch.equal(fv.linear(x, w, residual=bias, out=bias), expected)


@pytest.mark.parametrize("name", ["linear", "gated_linear", "mlp", "moe"])
def test_the_samples_run(name):
    op = OPS[name].in_format["uint4"]
    for sample in op.samples(tensor_maker(torch.float32, "cpu")):
        expected = op.function(*plain(sample.args), **sample.kwargs)
        torch.testing.assert_close(op.function(*sample.args, **sample.kwargs), expected)


def operators_in(graph):
    return [str(node.target).split(".")[1] for node in graph.nodes if "fused_vendor." in str(node.target)]


def test_one_compiled_graph_serves_new_row_counts():
    graphs, rest = [], operands()

    def backend(module, inputs):
        graphs.append(operators_in(module.graph))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    compiled = torch.compile(layers, fullgraph=True, backend=backend)
    for rows in (3, 17):
        x = torch.randn(rows, 160)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x, *rest), layers(x, *rest))
    assert graphs == [["uint4_linear", "uint4_gated_linear", "uint4_mlp", "uint4_moe"]]


@torch.no_grad()
def test_the_back_end_fuses_the_halves_of_a_packed_weight():
    x, packed, down = torch.randn(5, 160), weight(144, 160), weight(160, 72)

    def block(x):
        gate, up = fv.linear(x, packed).chunk(2, -1)
        return fv.linear(F.silu(gate) * up, down) + x

    ours, outcomes = only_rewritten(block)
    torch.testing.assert_close(ours(x), block(x))
    assert {*rewritten(outcomes)} == {"uint4_gated_linear + silu", "uint4_linear + residual"}


def test_a_record_is_saved_and_exported():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return fv.linear(x, w), w

    x, w = torch.randn(5, 160), weight(72, 160)
    torch.save(w, saved := io.BytesIO())
    torch.export.save(torch.export.export(Layer(), (x, w)), exported := io.BytesIO())
    program = torch.export.load(io.BytesIO(exported.getvalue())).module()
    result, returned = program(x, torch.load(io.BytesIO(saved.getvalue())))
    assert torch.equal(result, fv.linear(x, w)) and torch.equal(returned.dequantize(), w.dequantize())


def test_kernels_decline_it():
    x, w = torch.randn(5, 160), weight(72, 160)
    with pytest.raises(fv.BackendError, match="it has no kernel for uint4_gated_linear"):
        fv.gated_linear(x, w, w, backend="triton")
    problem = GemmWorkload(64, 64, 256, scheme="group", format="uint4").problem(
        torch.bfloat16, KNOWN_GPUS["sm_90"]
    )
    assert (problem.k, problem.weight_format.bits, problem.group_size) == (256, 4, 128)
    assert problem.has_aligned_inputs and problem.inputs[-2:] == ("weight_scale", "weight_zeros")
    for op in (OPS["linear"], OPS["linear"].in_format["fp8"]):
        for kernel in op.implementations:
            if kernel.backend != "opencl":
                assert "it takes no uint4 weights" in kernel.decline(problem).message


def test_mistakes_name_what_would_do():
    x, w, fp8 = torch.randn(5, 160), weight(72, 160), fv.quantize(torch.randn(72, 160), "row")

    def record(scale=w.scale, **others):
        return fv.Quantized(w.data, scale, format="uint4", **others)

    for call, error, message in [
        (lambda: fv.quantize(x, "row", format="int3"), ValueError, "format must be one of ('fp8', 'int4', "),
        (
            lambda: fv.quantize(x, "block", format="uint4"),
            ValueError,
            "scheme must be one of ('row', 'group')",
        ),
        (lambda: weight(8, 8, group_size=16), ValueError, "group_size must be one of (128, 64, 32)"),
        (lambda: weight(8, 7), ValueError, "tensor must have a multiple of 2 columns"),
        (
            lambda: record(w.scale[:, :4]),
            ValueError,
            "scale must have shape [72, 1] (row) or [72, 2] or [72, 3]",
        ),
        (lambda: record(zeros=w.zeros[:1]), ValueError, "zeros must have shape [72, 5]"),
        (lambda: record(zeros=w.scale), TypeError, "zeros must have dtype uint8"),
        (lambda: fv.linear(x[:, :80], w), ValueError, "weight must have shape [N, 80], got [72, 160]"),
        (lambda: fv.linear(weight(5, 160), w), TypeError, "x must be a tensor with uint4 weights"),
        (lambda: fv.linear(weight(5, 160), fp8), TypeError, "x must have weight's format, fp8, got uint4"),
        (lambda: fv.mlp(x, w, fp8), TypeError, "w2 must have w1's format, uint4, got fp8"),
        (lambda: fv.gated_linear(x, w, record()), ValueError, "up_weight must have gate_weight's group size"),
    ]:
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            call()
