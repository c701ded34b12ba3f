"""What `torch.compile` offers must keep working. These run all of Inductor, unless they say otherwise."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code

import fused_vendor as fv
from fused_vendor.compile import FORCE, backend
from fused_vendor.policy import rewrites
from fused_vendor.runtime import torch_ops
from tests.compile.support import FORCED, compiled, reasons, reported, rewritten
from tests.support import path_as_installed, run_python

BLOCK = {"layer_norm": 1, "linear + gelu": 1, "linear + residual": 1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


@pytest.fixture
def forced(monkeypatch):
    """torch takes no options beside a mode."""
    monkeypatch.setattr(rewrites, "why_not", lambda match: None)


@torch.no_grad()
def test_the_compiled_code_calls_our_ops_on_the_models_own_weights():
    model, x = Block(), torch.randn(3, 16)
    ours = compiled(model, FORCED)
    result, (code,) = run_and_get_code(ours, x)
    torch.testing.assert_close(result, model(x))
    calls = code.split("def call(")[1]
    assert calls.count("= torch.ops.fused_vendor.linear.default(") == 2
    assert "empty_strided" not in calls and "extern_kernels" not in calls

    model.up.weight.mul_(2)
    model.down.load_state_dict(nn.Linear(32, 16).state_dict(), assign=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(ours(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [True, None])
def test_one_dynamic_graph_serves_every_size(dynamic):
    model = Block()
    ours = compiled(model, FORCED, dynamic=dynamic)
    with reported() as outcomes:
        for shape in ((2, 3, 16), (4, 5, 16)):
            ours(torch.randn(shape))
    assert rewritten(outcomes) == dict.fromkeys(BLOCK, 1 if dynamic else 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(7, 2, 16), torch.randn(3, 300, 16)):
            torch.testing.assert_close(ours(x), model(x))


def test_training_gives_eagers_gradients():
    model, x = Block(), torch.randn(3, 16, requires_grad=True)
    inputs, weights = [x, *model.parameters()], torch.randn(3, 16)
    with reported() as outcomes:
        found = torch.autograd.grad(compiled(model)(x), inputs, weights)
    assert rewritten(outcomes) == BLOCK
    torch.testing.assert_close(found, torch.autograd.grad(model(x), inputs, weights))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_autocast_gives_eagers_dtype_and_accuracy(mode):
    model, x = Block(), torch.randn(64, 16)
    exact = model(x)
    with mode(), torch.autocast("cpu", torch.bfloat16), reported() as outcomes:
        result, eager = compiled(model)(x), model(x)
    assert rewritten(outcomes) == BLOCK
    assert result.dtype == eager.dtype
    assert 0 < (result - exact).norm() <= 1.1 * (eager - exact).norm()


@torch.no_grad()
@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune"),
        ({"options": {"shape_padding": True, "force_shape_pad": True}}, "force_shape_pad"),
    ],
)
def test_modes_and_options_reach_inductor_and_do_not_stay(monkeypatch, settings, name):
    from torch._inductor import compile_fx

    seen, inner = [], compile_fx._compile_fx_inner

    def spy(*args, **kwargs):
        seen.append(inductor_config.get_config_copy()[name])
        return inner(*args, **kwargs)

    monkeypatch.setattr(compile_fx, "_compile_fx_inner", spy)
    model, x = Block(), torch.randn(3, 16)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        torch.testing.assert_close(torch.compile(model, backend=backend, **settings)(x), model(x))
    assert seen == [True]
    assert inductor_config.get_config_copy()[name] is False


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fused_vendor.forse": True}}, "unknown option 'fused_vendor.forse'"),
        ({"options": {FORCE: "no"}}, "must be True or False"),
        ({"options": {"no_such_option": True}}, "no_such_option"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(Block(), backend=backend, **settings)(torch.randn(3, 16))


@torch.no_grad()
def test_inductors_cache_is_used_and_never_mixes_up_graphs():
    model, x = Block(), torch.randn(3, 16)

    def code(options):
        torch.compiler.reset()
        counters.clear()
        result, (source,) = run_and_get_code(compiled(model, options), x)
        torch.testing.assert_close(result, model(x))
        return source

    quick = {"fallback_by_default": True}
    assert "fused_vendor.linear" in code(quick | FORCED)
    assert "fused_vendor.linear" not in code(quick)
    assert "fused_vendor.linear" in code(quick | FORCED)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("changed", ["version", "source"])
def test_torchs_caches_do_not_serve_the_backward_pass_of_other_code(changed, monkeypatch, tmp_path):
    x, weight = torch.randn(3, 16, requires_grad=True), torch.randn(8, 16)

    def gradient():
        torch.compiler.reset()
        counters.clear()
        plain = torch.compile(lambda x: fv.linear(x, weight), options={"fallback_by_default": True})
        return torch.autograd.grad(plain(x).sum(), x)[0]

    with torch.compiler.config.patch(cache_key_tag="the user's own"):
        old, _ = gradient(), gradient()
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1
        formula = torch_ops._gradients
        monkeypatch.setattr(torch_ops, "_gradients", lambda *given: [-formula(*given)[0], *[None] * 4])
        if changed == "version":
            monkeypatch.setattr(fv, "__version__", "another")
        else:
            (tmp_path / "ops.py").write_text("another formula")
            monkeypatch.setattr(torch_ops, "_PACKAGE", tmp_path)
        torch.testing.assert_close(gradient(), -old)
        assert torch.compiler.config.cache_key_tag == "the user's own"


@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    model, x = nn.Sequential(*[Block() for _ in range(10)]), torch.randn(3, 16)
    expected = model(x)
    with reported() as outcomes:
        for block in model:
            block.compile(backend=backend, options=FORCED, fullgraph=True)
        torch.testing.assert_close(model(x), expected)
    assert rewritten(outcomes) == BLOCK


@torch.no_grad()
def test_a_nested_region_is_rewritten():
    class Region(Block):
        forward = torch.compiler.nested_compile_region(Block.forward)

    model, x = nn.Sequential(Region(), Region()), torch.randn(3, 16)
    with reported() as outcomes:
        torch.testing.assert_close(compiled(model, FORCED)(x), model(x))
    assert rewritten(outcomes) == BLOCK


@torch.no_grad()
def test_each_side_of_a_graph_break_is_rewritten():
    first, second, x = Block(), Block(), torch.randn(3, 16)
    between = torch.compiler.disable(lambda x: x.flip(0))

    def model(x):
        return second(between(first(x)))

    with reported() as outcomes:
        torch.testing.assert_close(compiled(model, FORCED, fullgraph=False)(x), model(x))
    assert rewritten(outcomes) == dict.fromkeys(BLOCK, 2)


@torch.no_grad()
def test_a_deep_residual_stream_compiles_when_a_new_op_comes_last():
    """In a process of its own, where Inductor has met none of the ops."""
    script = """
import torch, fused_vendor as fv
def deep(x, weight):
    for _ in range(40):
        x = fv.linear(x, weight, residual=x)
    return fv.rms_norm(x)
inputs = torch.randn(4, 8), torch.randn(8, 8) / 30
torch.testing.assert_close(torch.compile(deep, fullgraph=True)(*inputs), deep(*inputs))
"""
    run_python("-c", script, TORCHINDUCTOR_FORCE_DISABLE_CACHES=1)


def test_an_optimized_model_compiles():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).eval(), torch.randn(3, 16)
    optimized = copy.deepcopy(model)
    fv.optimize(optimized, force=True)
    torch.testing.assert_close(compiled(optimized, FORCED)(x), model(x))


@torch.no_grad()
def test_on_the_cpu_nothing_is_rewritten_and_the_log_says_why(caplog):
    model, x = nn.Sequential(Block(), Block()), torch.randn(3, 16)
    with reported() as outcomes, caplog.at_level(logging.INFO, "fused_vendor.compile"):
        torch.testing.assert_close(compiled(model, {"fallback_by_default": True})(x), model(x))
    assert not rewritten(outcomes) and "only on Hopper" in reasons(outcomes)
    lines = [" ".join(line.split()) for line in caplog.messages[-1].splitlines()]
    assert lines[:2] == ["Rewritten: 0", "Left to Inductor: 6"]
    assert lines[2].startswith("2 × linear + gelu *.up our kernels")


def test_torch_finds_the_back_end_by_name_with_no_import(tmp_path):
    script = """
import logging, sys, torch
logging.basicConfig(stream=sys.stdout)
logging.getLogger("fused_vendor.compile").setLevel("INFO")
model, x = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()), torch.randn(3, 16)
options = {"fused_vendor.force": True, "cpp.vec_isa_ok": False}  # the second skips slow probes of the CPU
with torch.no_grad():
    ours = torch.compile(model, backend="fused_vendor", options=options)
    torch.testing.assert_close(ours(x), model(x))
"""
    assert "linear + relu" in run_python("-c", script, PYTHONPATH=path_as_installed(tmp_path)).stdout
