"""What the models of the end-to-end suite have beyond a plain transformer is rewritten, and stays right."""

import pytest
import torch
from torch import nn

from benchmarks.measure_models import in_fp32
from benchmarks.models import SMALL_MODEL_CASES
from fused_vendor.compile import FORCE, backend
from fused_vendor.ops.modulated_norm import MODULATED_NORM
from fused_vendor.ops.normed_rotary import NORMED_ROTARY
from fused_vendor.policy import rewrites
from fused_vendor.runtime import usage
from tests.compile.support import only_rewritten, reported, rewritten
from tests.programs.counting import plans_run
from tests.support import GPU, on_triton, thorough

SDPA = nn.functional.scaled_dot_product_attention
CASES = {each.name: each for each in SMALL_MODEL_CASES}
EXPECTED = {
    "small-modernbert-ragged": {"qkv + rotary": 2},
    "small-qwen-image-lora": {
        "qkv + adapter + rms_norm + rotary": 2,
        "linear + adapter + gelu_tanh": 2,
        "layer_norm + scale and shift": 5,
    },
    "small-wan": {"rms_norm across heads + rotary": 2, "linear + scale + residual": 2},
    "small-whisper": {"conv1d + gelu": 2, "copy before attention": 9},
}


@pytest.mark.parametrize("name", thorough(*EXPECTED))
@torch.no_grad()
def test_a_model_is_rewritten_and_as_accurate_as_in_eager(name):
    torch.manual_seed(0)
    model, inputs = CASES[name].build(torch.bfloat16)
    given = inputs().get("batches", [inputs()])[0]
    function, outcomes = only_rewritten(model)
    results = function(**given)[0], model(**given)[0]
    wide = {
        key: each.float() if getattr(each, "dtype", None) == torch.bfloat16 else each
        for key, each in given.items()
    }
    exact = nn.Module.float(model)(**wide)[0]
    ours, eager = [(each - exact).norm() for each in results]
    assert ours <= 1.1 * eager
    assert EXPECTED[name].items() <= rewritten(outcomes).items()


@pytest.mark.gpu
@pytest.mark.parametrize("is_forced", [False, True], ids=["default", "forced"])
@pytest.mark.parametrize("name", ["small-qwen3-ragged", *EXPECTED])
@torch.no_grad()
def test_on_a_gpu_the_back_end_is_as_accurate_as_eager(name, is_forced):
    case = CASES[name]
    with torch.device(GPU):
        model, inputs = case.build(torch.bfloat16)
    exact, eager = in_fp32(case, model, inputs), case.runner(model, inputs, None).checked()
    with reported() as outcomes:
        ours = case.runner(model, inputs, {"backend": backend, "options": {FORCE: is_forced}}).checked()
    assert (ours - exact).norm() <= 1.1 * (eager - exact).norm()
    assert {*EXPECTED.get(name, ())} <= {*rewritten(outcomes)} if is_forced else rewritten(outcomes)


def wide_gate(x, weight, gate):
    return (x.float() + nn.functional.linear(x, weight) * gate).type_as(x)


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.bfloat16, True), (torch.float16, False)])
def test_a_float32_gate_is_rounded_only_where_it_keeps_its_range(dtype, is_fused):
    x, weight = torch.randn(2, 50, 32, dtype=dtype), torch.randn(32, 32, dtype=dtype) / 2**14
    gate = torch.randn(2, 1, 32) * 2**17
    function, outcomes = only_rewritten(wide_gate)
    torch.testing.assert_close(function(x, weight, gate), wide_gate(x, weight, gate), rtol=0.03, atol=0.05)
    assert ("linear + scale + residual" in rewritten(outcomes)) == is_fused


def test_a_float16_gate_that_the_model_widens_does_not_overflow():
    def gated(x, weight, gate, residual):
        return (residual.float() + nn.functional.linear(x, weight).float() * gate.float()).half()

    sizes_and_values = ((4, 16), 5), ((16, 16), 5), ((16,), 200), ((4, 16), -60000)
    given = [torch.full(*each, dtype=torch.float16) for each in sizes_and_values]
    assert only_rewritten(gated)[0](*given).unique().tolist() == [20000]


def modulated(x, settings):
    scale, shift = settings.chunk(2, 1)
    return nn.functional.layer_norm(x, (32,)) * (1 + scale) + shift


def modulated_in_float32(x, settings):
    """Wan's block widens x, and then its norm does so again."""
    scale, shift = settings.float().chunk(2, 1)
    normed = nn.functional.layer_norm(x.float().float(), (32,)).to(torch.float32)
    return (normed * (1 + scale) + shift).type_as(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("block", [modulated, modulated_in_float32])
def test_the_norm_of_a_blocks_input_takes_a_scale_and_shift_for_each_batch(block, dynamic, device):
    x, settings = [torch.randn(3, length, 32).to(device, torch.bfloat16) for length in (5, 2)]
    function, outcomes = only_rewritten(block, dynamic=dynamic)
    with plans_run() as plans:
        result, exact = function(x, settings), block(x.float(), settings.float())
    assert [each.backend for each in plans] == ["torch" if device == "cpu" else "triton"]
    assert result.dtype == x.dtype and (result - exact).norm() <= 1.1 * (block(x, settings) - exact).norm()
    assert rewritten(outcomes) == {"layer_norm + scale and shift": 1}


def test_a_scale_for_each_batch_serves_a_width_that_changes():
    def scaled(x, weight, scale):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight * scale

    function, outcomes = only_rewritten(scaled, dynamic=True)
    for width in (32, 48):
        given = torch.randn(3, 5, width), torch.randn(width), torch.randn(3, 1, width)
        torch.testing.assert_close(function(*given), scaled(*given))
    assert rewritten(outcomes) == {"rms_norm + scale and shift": 1}


def test_masks_that_differ_only_in_the_place_of_a_size_are_not_shared():
    def both_ways(q):
        at = torch.arange(length := q.shape[2])
        forward = at.view(1, 1, length, 1) >= at.view(1, 1, 1, length)
        backward = at.view(1, 1, 1, length) >= at.view(1, 1, length, 1)
        return SDPA(q, q, q, forward), SDPA(q, q, q, backward)

    function, _ = only_rewritten(both_ways)
    for length in (8, 9):  # the second makes it dynamic
        q = torch.randn(2, 2, length, 16)
        torch.testing.assert_close(function(q), both_ways(q))


def test_a_frozen_key_keeps_its_copy_when_the_query_needs_gradients():
    def attend(q, x):
        k = x.exp()
        heads = k.transpose(1, 2).contiguous()
        return SDPA(q, heads, heads).sum() + k.mul_(2).sum()

    q, x = torch.randn(2, 2, 8, 16).double().requires_grad_(), torch.randn(2, 8, 2, 16).double()
    ours, plain = [torch.autograd.grad(each(q, x), q) for each in (only_rewritten(attend)[0], attend)]
    torch.testing.assert_close(ours, plain)


def test_an_assigned_rotary_embedding_keeps_the_calls_that_shaped_its_result():
    def assigned(x, cos, sin):
        even, odd, result = x[..., 0::2], x[..., 1::2], torch.empty_like(torch.rand_like(x))
        result[..., 0::2] = even * cos - odd * sin
        result[..., 1::2] = even * sin + odd * cos
        return result

    given = torch.randn(2, 4, 4, 16), torch.randn(4, 8), torch.randn(4, 8)
    (function, outcomes), results = only_rewritten(assigned), []
    for each in (function, assigned):
        torch.manual_seed(0)
        results.append((each(*given), torch.rand(3)))
    torch.testing.assert_close(*results)
    assert rewritten(outcomes) == {"rotary": 1}


def complex_rotary(x, angles):
    for _ in range(2):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        x = torch.view_as_real(pairs * angles.unsqueeze(1)).flatten(3).type_as(x)
    return x


def test_a_complex_rotary_embedding_is_taken_by_default_and_its_tables_are_made_once():
    x, angles = torch.randn(2, 5, 3, 16).bfloat16(), torch.randn(5, 8, dtype=torch.complex64)
    graphs = []

    def why_not(match):
        graphs.append(match.root.graph)
        return rewrites._why_not_at_its_size(match)

    function, outcomes = only_rewritten(complex_rotary, why_not)
    torch.testing.assert_close(function(x, angles), complex_rotary(x, angles))
    assert rewritten(outcomes) == {"rotary": 2}
    assert sum(each.target == "repeat_interleave" for each in graphs[0].nodes) == 2


def gemma_heads(x, weight, cos, sin):
    """With heads of 256, of which a quarter is turned."""
    x = x.unflatten(-1, (-1, 256))
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())
    x = normed.type_as(x).transpose(1, 2)
    first, rest = x[..., :64], x[..., 64:]
    partners = torch.cat((-first[..., 32:], first[..., :32]), -1)
    return torch.cat((first * cos + partners * sin, rest), -1)


def test_a_wide_heads_norm_joins_a_partial_rotary_embedding():
    arguments = torch.randn(2, 5, 768), torch.randn(256), *torch.randn(2, 1, 1, 5, 64)
    function, outcomes = only_rewritten(gemma_heads, dynamic=False)
    torch.testing.assert_close(function(*arguments), gemma_heads(*arguments))
    assert rewritten(outcomes) == {"rms_norm + partial rotary": 1}
    function, outcomes = only_rewritten(gemma_heads, rewrites.why_not_in_eager)
    function(*arguments)
    assert rewritten(outcomes) == {"rms_norm + partial rotary": 1}


@on_triton((torch.float32,))
@pytest.mark.parametrize("op", [MODULATED_NORM, NORMED_ROTARY], ids=lambda op: op.name)
def test_a_new_batch_or_length_is_not_planned_again(target, op, cold_plans, monkeypatch):
    monkeypatch.setattr(usage, "_records", {})
    make = target.make
    for batch, length in ((2, 5), (3, 4), (2, 9)):
        if op is MODULATED_NORM:
            arguments = make(batch, length, 48), *make(batch, 3, 48).chunk(3, 1)[:2], True, 1e-6
        else:
            arguments = make(batch, length, 3, 32), make(96), *make(2, 1, length, 1, 16), 1e-6, True, False
        torch.testing.assert_close(op.call(*arguments, backend="triton"), op.reference(*arguments))
    assert sum(each["misses"] for each in usage.entries()) == 1
