"""Inside a compiled graph our operators skip torch's dispatcher, unless a part of torch must see them."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import fused_vendor as fv
from fused_vendor.core.torch_private import TorchDispatchMode
from fused_vendor.ops.qkv import QKV_LINEAR_INTO_CACHE
from fused_vendor.runtime import torch_ops
from fused_vendor.tools.workloads import tensor_maker
from tests.compile.support import FORCED, compiled, reported, rewritten
from tests.support import sample_of

LINEAR = torch.ops.fused_vendor.linear.default


@pytest.fixture
def dispatched():
    """It is called once for each call that has come through the dispatcher."""
    with mock.patch.object(torch_ops, "disable_autocast", wraps=torch_ops.disable_autocast) as spy:
        yield spy


def linear(x):
    return LINEAR(x, torch.eye(4), None, None, None, "relu", "auto", None)


@torch.no_grad()
@pytest.mark.parametrize("window", [None, (20, 0)])
def test_no_call_in_a_graph_with_dynamic_sizes_is_dispatched(dispatched, window):
    arguments = sample_of(QKV_LINEAR_INTO_CACHE, "halves", tensor_maker(torch.float32, "cpu")).args
    given = QKV_LINEAR_INTO_CACHE.named(arguments)
    given = given._replace(k_cache=given.k_cache.clone(), cos=None, sin=None)

    def layer(x):
        tensors = QKV_LINEAR_INTO_CACHE.tensors(given._replace(x=x))
        q = QKV_LINEAR_INTO_CACHE.call(*tensors, 128, 1e-6, False, None)[:, None, :, :128]
        return fv.linear(
            fv.attention(q, given.k_cache, given.v_cache, window=window), given.q_weight[:, :128]
        )

    function = compiled(layer, dynamic=True)
    torch._dynamo.mark_dynamic(x := given.x[:, :5].clone(), 1)
    function(x)  # torch watches a graph's first run
    dispatched.reset_mock()
    x = given.x[:, :7].clone()
    result = function(x)
    assert not dispatched.called
    torch.testing.assert_close(result, layer(x))


@torch.no_grad()
def test_a_rewritten_sdpa_is_not_dispatched(dispatched):
    function = compiled(lambda q: F.scaled_dot_product_attention(q, q, q), FORCED)
    q = torch.randn(2, 2, 8, 16)
    with reported() as outcomes:
        function(q)
    assert rewritten(outcomes) == {"attention": 1}
    dispatched.reset_mock()
    torch.testing.assert_close(function(q), F.scaled_dot_product_attention(q, q, q))
    assert not dispatched.called


def test_a_result_can_be_changed_in_place_after_the_first_run_too():
    layer, x = torch.nn.Linear(16, 16), torch.randn(2, 4, 16)
    function = compiled(layer)
    for _ in range(2):
        torch.testing.assert_close(function(x).relu_(), layer(x).relu())


def test_autograd_and_a_wrong_call_still_go_through_the_dispatcher():
    x = torch.tensor([[1.0, -2, 3, -4]], requires_grad=True)
    linear(x).sum().backward()
    assert x.grad.tolist() == [[1, 0, 1, 0]]
    with pytest.raises(RuntimeError, match="missing value"):
        LINEAR(x.detach())


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_sees_the_operator(base):
    seen = []

    def see(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    hook = "__torch_function__" if base is TorchFunctionMode else "__torch_dispatch__"
    with type("Seeing", (base,), {hook: see})():
        linear(torch.ones(2, 4))
    assert LINEAR in seen


def test_the_profiler_sees_the_operator():
    with torch.autograd.profiler.profile() as profile:
        linear(torch.ones(2, 4))
    assert "fused_vendor::linear" in [each.name for each in profile.function_events]
