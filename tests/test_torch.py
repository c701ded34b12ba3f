"""Autograd, autocast and torch.compile."""

import re

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor.core.op import OPS
from fused_vendor.runtime import dispatch
from fused_vendor.runtime.dispatch import bind
from fused_vendor.runtime.torch_ops import operator_arguments
from fused_vendor.tools.accuracy import as_tuple
from fused_vendor.tools.workloads import tensor_maker
from tests.support import GPU, run_python

devices = pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def bound_samples(op, device):
    return [bind(op, *each.args, **each.kwargs) for each in op.samples(tensor_maker(torch.float32, device))]


def leaves(tensors, dtype=torch.float32):
    return [
        t.detach().to(dtype).requires_grad_() if t is not None and t.is_floating_point() else t
        for t in tensors
    ]


def differentiable(results):
    return [each for each in as_tuple(results) if each.requires_grad]


@devices
@every_op
def test_gradients_match_fp64(op, device):
    for tensors, options in bound_samples(op, device):
        ours, exact = leaves(tensors), leaves(tensors, torch.float64)
        results = differentiable(dispatch.call(op, tuple(ours), options, "auto", None))
        seeds = [torch.randn_like(result) for result in results]
        torch.autograd.backward(results, seeds)
        torch.autograd.backward(
            differentiable(op.reference(*exact, *options)), [seed.double() for seed in seeds]
        )
        for got, wanted in zip(ours, exact, strict=True):
            if got is not None and wanted.grad is None:
                assert got.grad is None
            elif got is not None:
                assert (got.grad - wanted.grad).norm() <= 1e-5 * wanted.grad.norm()


@devices
def test_a_tensor_used_twice_gets_both_gradients(device):
    x, weight = torch.randn(2, 16, 16, device=device)
    ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    (fv.linear(ours, weight, activation="gelu", residual=ours) + ours).sum().backward()
    (F.gelu(exact @ weight.double().T) + 2 * exact).sum().backward()
    torch.testing.assert_close(ours.grad, exact.grad.float(), rtol=1e-4, atol=1e-5)


def test_out_refuses_to_drop_gradients():
    x = torch.ones(4, 4, requires_grad=True)
    with pytest.raises(ValueError, match="requires grad"):
        fv.linear(x, x, out=torch.empty(4, 4))


@devices
@every_op
def test_opcheck(op, device):
    tensors, options = bound_samples(op, device)[1]
    registered = getattr(torch.ops.fused_vendor, op.name)
    arguments = operator_arguments(op, tuple(leaves(tensors)), options, "auto", None)
    assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


@devices
def test_autocast_narrows_weights_and_keeps_an_fp32_residual(device):
    x, weight, residual = torch.randn(3, 64, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        plain = fv.linear(x.bfloat16(), weight)
        torch.testing.assert_close(plain, F.linear(x.bfloat16(), weight))
        summed = fv.linear(x.bfloat16(), weight, residual=residual)
    torch.testing.assert_close(summed, plain + residual, rtol=0, atol=2**-3)


@devices
def test_fullgraph_as_the_very_first_call(device):
    script = f"""
import torch, fused_vendor as fv
weight, bias = torch.randn(64, 64, device={device!r}).half() / 8, torch.randn(64, device={device!r}).half()
def block(x):
    normed, total = fv.add_layer_norm(x, fv.linear(x, weight, bias, activation="gelu"), bias, bias)
    return fv.masked_softmax(fv.gated_linear(normed, weight, weight), total > 0)
compiled = torch.compile(block, fullgraph=True, backend="inductor" if weight.is_cuda else "aot_eager")
for m in (8, 3, 17, 130):
    x = torch.randn(m, 64, device={device!r}).half()
    assert torch.equal(compiled(x), block(x))
"""
    run_python("-c", script)


@devices
@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_op_is_one_node_of_a_compiled_graph(op, device, dynamic):
    sample = list(op.samples(tensor_maker(torch.float32, device)))[1]
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    re.purge()  # a cached pattern would hide that a check cannot be traced
    compiled = torch.compile(op.function, backend=backend, fullgraph=True, dynamic=dynamic)
    result = compiled(*sample.args, **sample.kwargs)
    assert targets.count(f"fused_vendor.{op.name}") == 1
    torch.testing.assert_close(result, op.function(*sample.args, **sample.kwargs), rtol=0, atol=0)


@devices
@every_op
def test_each_op_exports_and_runs_in_inference_mode(op, device):
    tensors, options = bound_samples(op, device)[1]

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return dispatch.call(op, tensors, options, "auto", None)

    expected, exported = Wrapper()(*tensors), torch.export.export(Wrapper(), tensors)
    assert f"fused_vendor.{op.name}" in str(exported.graph)
    torch.testing.assert_close(exported.module()(*tensors), expected, rtol=0, atol=0)
    with torch.inference_mode():
        fresh = [None if each is None else each.clone() for each in tensors]
        torch.testing.assert_close(Wrapper()(*fresh), expected)


@devices
@every_op
def test_a_result_that_needs_grad_can_be_changed_in_place(op, device):
    for tensors, options in bound_samples(op, device):
        result = as_tuple(dispatch.call(op, tuple(leaves(tensors)), options, "auto", None))[0]
        assert result.relu_().grad_fn is not None


def test_func_transforms_see_through_the_ops():
    x, weight = torch.randn(2, 8, 8)
    ours = torch.func.vmap(torch.func.jacfwd(lambda row: fv.linear(row, weight, activation="silu")))(x)
    torch.testing.assert_close(ours, torch.func.vmap(torch.func.jacfwd(lambda row: F.silu(weight @ row)))(x))
