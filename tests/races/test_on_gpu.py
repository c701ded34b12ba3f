"""Real races, on a GPU described as an A100 and as an L40S, and so runs the kernels that they would."""

import copy
from functools import partial

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from fused_vendor.backends.triton import launch
from fused_vendor.policy import races
from fused_vendor.policy.races import entrants, stopwatch
from tests.compile import zoo
from tests.fp8.support import relative_error
from tests.races import support
from tests.races.support import A100, L40S, Compiled, Mlp, Optimized, as_in_a_new_process, kept, plant
from tests.support import GPU

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:fused_vendor rewrote nothing")]
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_hidden_layers": 2}
on_both = pytest.mark.parametrize("facts", [A100, L40S], ids=["a100", "l40s"], indirect=True)


@pytest.fixture
def facts(request, monkeypatch):
    facts = getattr(request, "param", A100)
    support.describe_gpu_as(monkeypatch, facts)
    monkeypatch.setattr(entrants, "_has_built_cublaslt", lambda _: False)
    monkeypatch.setattr(launch, "_loaded", {})
    return facts


@pytest.fixture
def unhurried(monkeypatch):
    """Test processes share the cores."""
    monkeypatch.setenv("FUSED_VENDOR_RACE_SECONDS", "600")


@pytest.fixture
def always_faster(monkeypatch):
    """The timing runs, and its result is replaced, since other tests share the GPU."""
    compare = stopwatch.compare

    def faster(*given):
        assert all(seconds > 0 for each in compare(*given) for seconds in each)
        return [stopwatch.Seconds(2, 2), stopwatch.Seconds(1, 1)]

    monkeypatch.setattr(stopwatch, "compare", faster)


def llama():
    """Its padded call, and the result of that in float32."""
    model = zoo.transformer("llama", **zoo.SIZES | SIZES, num_key_value_heads=2, head_dim=128)
    model = model.eval().to(GPU, torch.bfloat16)
    mask = torch.ones(4, 200, dtype=torch.long, device=GPU)
    mask[1, 150:] = 0
    inputs = {"input_ids": torch.randint_like(mask, 50), "attention_mask": mask, "use_cache": False}
    return model, inputs, copy.deepcopy(model).float()(**inputs)[0]


def norm():
    return LlamaRMSNorm(1024).to(GPU, torch.bfloat16).eval()


def mlp():
    return Mlp(1024, 2816).to(GPU, torch.bfloat16).eval()


def rows():
    return torch.randn(2, 100, 1024, device=GPU, dtype=torch.bfloat16)


@on_both
@pytest.mark.parametrize("way", [Optimized, Compiled])
@pytest.mark.usefixtures("unhurried", "always_faster")
def test_each_triton_kernel_is_right_at_each_size_and_fits_that_gpu(way, facts, path):
    model, inputs, exact = llama()
    eager, ours = model(**inputs)[0], way(model)
    assert relative_error(ours(**inputs)[0], exact) <= 1.1 * relative_error(eager, exact)
    losers = [each for each in kept(path) if not each["backend"] and "no kernel" not in each["finding"]]
    assert not losers and {"gated_linear + silu", "linear + residual"} <= ours.rewrites
    assert 0 < max(kernel.metadata.shared for kernel in launch._loaded.values()) <= facts.shared_bytes


@on_both
@pytest.mark.parametrize("way", [Optimized, partial(Compiled, dynamic=True)], ids=["optimize", "compile"])
def test_a_first_run_keeps_to_its_time_and_a_second_has_no_race(way, facts, path, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    model, inputs, exact = llama()
    eager, state = model(**inputs)[0], copy.deepcopy(model.state_dict())
    generator, first = torch.cuda.get_rng_state(), way(model)
    assert relative_error(first(**inputs)[0], exact) <= 1.1 * relative_error(eager, exact)
    print(
        f"{races.ALLOWANCE.spent:.1f} s",
        *[f"{each['rewrite']}: {each['finding']}" for each in kept(path)],
        sep="\n",
    )
    assert 0 < races.ALLOWANCE.spent <= 30
    assert not [each for each in kept(path) if "wrong" in each["finding"] or "failed" in each["finding"]]
    assert torch.equal(generator, torch.cuda.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    as_in_a_new_process()
    (second := way(model))(**inputs)
    assert races.ALLOWANCE.spent == 0 and second.rewrites == first.rewrites


@on_both
@pytest.mark.usefixtures("unhurried", "always_faster")
def test_a_clear_winner_runs_on_triton(facts, monkeypatch):
    launches, x = [], rows()
    plant(monkeypatch, lambda run, *tensors: launches.append(1) or run(*tensors))
    expected, ours = norm()(x), Optimized(norm())
    ours(x)
    launches.clear()
    torch.testing.assert_close(ours(x), expected)
    assert ours.rewrites == {"rms_norm"} and launches == [1]


def wrong(run, *tensors):
    result = run(*tensors)
    result.view(-1)[-1:].add_(1)
    return result


def slow(run, *tensors):
    torch.cuda._sleep(5_000_000)
    return run(*tensors)


@on_both
@pytest.mark.parametrize(("way", "make"), [(Optimized, norm), (Compiled, mlp)])
@pytest.mark.parametrize(("kernel", "reason"), [(wrong, "is wrong at"), (slow, "is slower at")])
@pytest.mark.usefixtures("unhurried")
def test_a_planted_triton_kernel_is_left(kernel, reason, way, make, facts, monkeypatch):
    plant(monkeypatch, kernel)
    model, x = make(), rows()
    expected, ours = model(x), way(model)
    assert relative_error(ours(x), expected) < 0.01
    assert not ours.rewrites and reason in ours.told


@pytest.mark.usefixtures("facts", "unhurried", "always_faster")
def test_no_race_runs_inside_a_capture(path):
    x, graph = rows(), torch.cuda.CUDAGraph()
    expected, ours = norm()(x), Optimized(norm())
    with torch.cuda.graph(graph):
        result = ours(x)
    graph.replay()
    assert torch.equal(result, expected) and not path.exists()
    ours(x)
    assert ours.rewrites == {"rms_norm"}, ours.told


@pytest.mark.usefixtures("facts", "unhurried", "always_faster")
def test_cublaslt_races_first_once_it_is_built(monkeypatch, path):
    monkeypatch.setattr(entrants, "_has_built_cublaslt", lambda _: True)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()).to(GPU, torch.bfloat16).eval()
    expected, ours = model(x := rows()), Optimized(model)
    assert relative_error(ours(x), expected) < 0.01
    assert [each["backend"] for each in kept(path)] == ["cublaslt"]
