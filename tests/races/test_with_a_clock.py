"""Races on CPU tensors that are taken to be on an A100. The kernels are planted, and so is the clock."""

import copy
import random
import threading
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import nn

import fused_vendor as fv
from fused_vendor.backends.triton import Triton
from fused_vendor.build import sources
from fused_vendor.core.device import missing_gpu
from fused_vendor.core.op import Launch
from fused_vendor.models import blocks
from fused_vendor.policy import races, rewrites
from fused_vendor.policy.races import entrants, sizes, stopwatch
from fused_vendor.runtime import plan_cache, planning, torch_ops
from fused_vendor.runtime.tuning import outcomes, store
from tests.compile import zoo
from tests.models.test_experts import build as build_mixture
from tests.races.support import A100, L40S, Compiled, Mlp, Optimized, as_in_a_new_process, kept

pytestmark = pytest.mark.filterwarnings("ignore:fused_vendor rewrote nothing", "ignore:Dynamo detected")
both = pytest.mark.parametrize("way", [Optimized, Compiled])
GATED = {"gated_linear + silu"}
TORCHS_SECONDS = 0.004


@dataclass
class Track:
    """A timed turn of torch's calls takes TORCHS_SECONDS, and one of ours that divided by `speed`."""

    speed: object = lambda op, x: 2
    spoil: object = lambda result: result
    on_compiling: object = lambda op: None
    now: float = 0
    turn: float = TORCHS_SECONDS
    launches: list = field(default_factory=list)  # each op's name, its back end and the shape of x

    def clock(self):
        self.now, self.turn = self.now + self.turn, TORCHS_SECONDS
        return self.now

    def plan(self, op, tensors, options, backend, config, out):
        def run(*tensors):
            self.launches.append((op.name, backend, tensors[0].shape))
            self.turn = TORCHS_SECONDS / self.speed(op.name, tensors[0])
            return self.spoil(
                op.reference(*[each.float() if is_narrow(each) else each for each in tensors], *options).to(
                    tensors[0].dtype
                )
            )

        if backend == "torch":
            return planning.make_plan(op, tensors, options, backend, config, out)
        self.on_compiling(op.name)
        return planning.Plan(Launch(run, "planted"), backend, "")


def is_narrow(tensor):
    return tensor is not None and tensor.itemsize == 2


@pytest.fixture(autouse=True)
def _on_an_a100(monkeypatch):
    monkeypatch.setattr(rewrites, "facts_of", lambda _: A100)
    monkeypatch.setattr(blocks, "is_in_place_to_gain", lambda weight: True)
    monkeypatch.setattr(entrants, "_has_built_cublaslt", lambda _: False)
    monkeypatch.setattr(sizes, "LADDER", ((2, 64), (2, 4)))
    monkeypatch.setattr(races.contest, "MOST_SETS", 2)
    monkeypatch.setattr(stopwatch, "ROUNDS", 1)
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, module, *rest: module.forward
    )


@pytest.fixture
def track(monkeypatch):
    track = Track()
    monkeypatch.setattr(stopwatch, "clock", track.clock)
    for module in (plan_cache, races.runnable):
        monkeypatch.setattr(module, "make_plan", track.plan)
    return track


def run_mlp(way, rows=6, model=None):
    """Whatever was decided, the result is right."""
    model, x = (model or Mlp()).half().eval(), torch.randn(2, rows, 32).half()
    expected, ours = model(x), way(model)
    torch.testing.assert_close(ours(x), expected, atol=2e-3, rtol=2e-3)
    return ours


@both
def test_a_winner_is_taken_and_a_later_run_does_not_race(way, track, path):
    assert run_mlp(way).rewrites == GATED
    (outcome,) = kept(path)
    assert outcome["backend"] == "triton" and "2.00× as fast" in outcome["finding"]
    before = path.read_bytes()
    as_in_a_new_process()
    track.launches.clear()
    assert run_mlp(way).rewrites == GATED
    assert track.launches == [("gated_linear", "triton", (2, 6, 32))] and path.read_bytes() == before


def with_one_wrong_value(result):
    result.view(-1)[-1] += 0.25
    return result


@pytest.mark.parametrize(
    ("way", "planted", "reason"),
    [
        (Optimized, {"spoil": with_one_wrong_value}, "is wrong at"),
        (Compiled, {"spoil": lambda result: result * 1.005}, "is wrong at"),
        (Optimized, {"speed": lambda op, x: 0.5}, "is slower at"),
        (Compiled, {"speed": lambda op, x: 1.03}, "not clearly faster: 1.03×"),
    ],
)
def test_a_wrong_or_slow_kernel_is_left_for_good(way, planted, reason, track):
    vars(track).update(planted)
    for _ in range(2):
        track.launches.clear()
        ours = run_mlp(way)
        assert not ours.rewrites and reason in ours.told
        as_in_a_new_process()
    assert not track.launches


@pytest.mark.parametrize(("way", "length"), [(Optimized, 2), (partial(Compiled, dynamic=True), 32)])
def test_a_graph_for_any_size_must_win_at_each(way, length, track):
    track.speed = lambda op, x: 0.9 if x.shape[1] == length else 3
    ours = run_mlp(way)
    assert not ours.rewrites and f"is slower at [2, {length}, 48]" in ours.told


def test_such_a_graphs_outcome_serves_whatever_size_comes_first(track):
    run_mlp(Optimized, rows=6)
    track.launches.clear()
    assert run_mlp(Optimized, rows=11).rewrites == GATED and len(track.launches) == 1


class OnLastToken(Mlp):
    def forward(self, x):
        return super().forward(x[:, -1:])


def test_a_length_that_shows_only_in_a_stride_brings_no_new_race(track, path):
    for length in (7, 9):
        as_in_a_new_process()
        (model := Optimized(OnLastToken().half().eval()))(torch.randn(2, length, 32).half())
        assert model.rewrites == GATED and len(kept(path)) == 1


@both
def test_a_win_under_one_autocast_does_not_count_under_another(way, track):
    for dtype, spoil, expected in ((torch.float16, 0, GATED), (torch.bfloat16, 1, set())):
        as_in_a_new_process()
        track.spoil = partial(torch.add, other=spoil)
        with torch.autocast("cpu", dtype):
            (model := way(Mlp().eval()))(torch.randn(2, 6, 32))
        assert model.rewrites == expected


def test_a_file_that_cannot_be_written_is_tried_once_before_any_race(track, path, monkeypatch):
    store.save(path, A100, [])
    monkeypatch.setattr(store, "write_atomically", write := mock.Mock(side_effect=OSError("no space")))
    model = Compiled(nn.Sequential(*[Mlp(32, 32) for _ in range(3)]).half().eval())
    model(torch.randn(2, 6, 32).half())
    assert write.call_count == 1 and "no space" in model.told and not track.launches


def test_a_race_runs_no_global_hook(track, monkeypatch):
    seen, real = [], races.Contest.run

    def run(*arguments):
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            return real(*arguments)

    monkeypatch.setattr(races.Contest, "run", run)
    (model := Compiled(Mlp().half().eval()))(torch.randn(2, 6, 32).half())
    assert model.rewrites == GATED and not seen


def test_a_graph_of_fixed_sizes_races_at_its_own(track):
    track.speed = lambda op, x: 2 if x.shape[1] == 6 else 0.5
    assert run_mlp(Compiled, rows=6).rewrites == GATED
    as_in_a_new_process()
    assert not run_mlp(Compiled, rows=7).rewrites


def test_a_loser_gives_way_to_a_simpler_rewrite(track):
    track.speed = lambda op, x: 2 if op == "linear" else 0.5
    assert run_mlp(Optimized).rewrites == {"linear + silu + scale", "linear"}


@pytest.mark.parametrize(
    ("change", "is_raced_again"),
    [
        (lambda patch: None, False),
        (lambda patch: patch.setattr(torch, "__version__", "99"), True),
        (lambda patch: patch.setattr(entrants, "_installed", lambda name: "99"), True),
        (lambda patch: patch.setattr(sources, "source_version", lambda files: "edited"), True),
        (lambda patch: patch.setattr(torch_ops, "source_version", lambda: "edited"), True),
        (lambda patch: patch.setattr(rewrites, "facts_of", lambda _: L40S), True),
    ],
)
def test_an_outcome_expires(change, is_raced_again, track, monkeypatch, tmp_path):
    monkeypatch.delenv("FUSED_VENDOR_TUNING_FILE")
    monkeypatch.setenv("FUSED_VENDOR_CACHE_DIR", str(tmp_path))
    assert run_mlp(Compiled).rewrites == GATED
    as_in_a_new_process()
    track.speed = lambda op, x: 0.5
    change(monkeypatch)
    assert run_mlp(Compiled).rewrites == (set() if is_raced_again else GATED)


def test_the_decision_is_in_the_graph_that_inductors_caches_are_keyed_on(track, path, monkeypatch):
    codes = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper,
        "__call__",
        lambda _, module, *rest: codes.append(module.code) or module,
    )
    for speed in (2, 0.5):
        track.speed = lambda op, x, speed=speed: speed
        run_mlp(Compiled)
        as_in_a_new_process()
        path.unlink()
    assert "gated_linear" in codes[0] and "'triton'" in codes[0] and "fused_vendor" not in codes[1]


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("way", "error", "reason"),
    [
        (Optimized, torch.OutOfMemoryError("CUDA out of memory"), "too little memory"),
        (Compiled, fv.BackendError("build_failed", "Failed to find C compiler"), "Failed to find C compiler"),
        (Compiled, ZeroDivisionError("a surprise"), "a surprise"),
    ],
)
def test_an_error_leaves_the_model_alone_until_more_time_is_given(way, error, reason, track, monkeypatch):
    track.on_compiling = failing(error)
    ours = run_mlp(way)
    assert not ours.rewrites and reason in ours.told
    track.on_compiling = lambda op: None
    as_in_a_new_process()
    assert "FUSED_VENDOR_RACE_SECONDS is over 30" in run_mlp(way).told and not track.launches
    monkeypatch.setenv("FUSED_VENDOR_RACE_SECONDS", "31")
    as_in_a_new_process()
    assert run_mlp(way).rewrites == GATED


def unwritable(patch, path):
    path.write_text("")
    patch.setenv("FUSED_VENDOR_TUNING_FILE", str(path / "in a file.json"))


def of_another_gpu(patch, path):
    store.save(path, L40S, [])


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        (unwritable, "cannot be written"),
        (of_another_gpu, "was tuned on NVIDIA L40S"),
        (lambda patch, path: path.write_text("{"), "cannot be read as JSON"),
        (lambda patch, path: patch.setenv("FUSED_VENDOR_TUNING_FILE", "/dev/null"), "no file to keep"),
        (lambda patch, path: patch.setenv("FUSED_VENDOR_RACE_SECONDS", "0"), "SECONDS is 0"),
        (lambda patch, path: patch.setenv("FUSED_VENDOR_RACE_SECONDS", "soon"), "must be a number"),
        (lambda patch, path: patch.setattr(races, "_is_capturing", lambda: True), "being captured"),
        (lambda patch, path: patch.setattr(Triton, "missing_tool", lambda _: "none"), "not installed"),
    ],
)
def test_nothing_runs_and_nothing_is_written_where_no_race_is_possible(
    obstacle, reason, track, path, monkeypatch
):
    obstacle(monkeypatch, path)
    before = path.exists() and path.read_bytes()
    with pytest.warns(UserWarning, match=reason):
        assert not run_mlp(Compiled).rewrites
    assert not track.launches and before == (path.exists() and path.read_bytes())


def test_kept_outcomes_serve_with_no_time_for_races(track, monkeypatch):
    run_mlp(Optimized)
    monkeypatch.setenv("FUSED_VENDOR_RACE_SECONDS", "0")
    monkeypatch.setattr(store, "check_can_save", failing(OSError("read-only")))
    assert run_mlp(Optimized).rewrites == GATED


class ManyKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32 + 8 * at, 40 + 8 * at) for at in range(4))
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        for each in self.layers:
            x = each(x).relu()
        return self.norm(x)


@pytest.mark.thorough
def test_all_races_keep_to_their_time_and_leave_some_for_the_last(track, path):
    def compile_slowly(op):
        track.now += 1 if op == "linear" else 0.2

    track.on_compiling = compile_slowly
    ours = run_mlp(Optimized, model=ManyKinds())
    assert 20 < track.now <= 30 and "time for races ran out" in ours.told
    assert ours.rewrites == {"linear + relu", "layer_norm"}
    before = path.read_bytes()
    assert run_mlp(Optimized, model=ManyKinds()).told == ours.told and path.read_bytes() == before


def test_a_compiler_that_runs_over_is_not_waited_for_and_launches_nothing(track, monkeypatch):
    has_ended, threads = threading.Event(), []

    def hang(op):
        threads.append(threading.current_thread())
        has_ended.wait(60)

    track.on_compiling = hang
    monkeypatch.setenv("FUSED_VENDOR_RACE_SECONDS", "0.5")
    assert "time for races ran out" in run_mlp(Compiled).told
    has_ended.set()
    for each in threads:
        each.join()
    assert not track.launches


def test_a_process_waits_for_anothers_race_only_as_long_as_it_may(track, path, monkeypatch):
    monkeypatch.setenv("FUSED_VENDOR_RACE_SECONDS", "0.05")
    with FileLock(f"{path}.race.lock"):
        assert "time for races ran out" in run_mlp(Compiled).told and not track.launches


def test_a_race_that_another_process_has_just_run_is_not_run_again(track, path, monkeypatch):
    run_mlp(Compiled)
    theirs = path.read_bytes()
    path.unlink()
    as_in_a_new_process()
    track.launches.clear()
    monkeypatch.setattr(outcomes, "prepare", lambda *_: path.write_bytes(theirs))
    assert run_mlp(Compiled).rewrites == GATED and len(track.launches) == 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)
        self.register_buffer("total", torch.zeros(2, 6, 32))

    def forward(self, x):
        self.total += F.relu(self.fc(x)) + x
        return x.mul_(2) + self.total


@both
def test_a_race_changes_no_state_no_input_and_no_generator(way, track):
    model, x = Stateful().half().eval(), torch.randn(2, 6, 32).half()
    plain, given = copy.deepcopy((model, x))
    expected, ours = plain(given), way(model)
    generators = torch.get_rng_state(), random.getstate()
    result = ours(x)
    assert ours.rewrites == {"linear + relu + residual"}
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    close = partial(torch.testing.assert_close, atol=4e-3, rtol=2e-3)
    close((result, x, model.state_dict()), (expected, given, plain.state_dict()))


def test_warm_up_races_the_kernels_and_not_the_plain_torch_that_it_rehearses_with(track, monkeypatch):
    monkeypatch.setattr(fv.models.warming, "_build", lambda calls: None)
    track.spoil, model = with_one_wrong_value, Mlp().half().eval()
    ours = Optimized(model)
    fv.warm_up(model, torch.randn(2, 6, 32).half())
    assert not ours.rewrites and "is wrong at" in ours.told


def test_under_autocast_both_sides_run_in_16_bits(track):
    model, x = Mlp().eval(), torch.randn(2, 6, 32)
    ours = Optimized(model)
    with torch.autocast("cpu", torch.float16):
        assert ours(x).dtype == torch.float16
    assert ours.rewrites == GATED


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda x, w: F.linear(x, w).relu(), ["neg"]),
        (lambda x, w: F.linear(x, w).relu().sin(), []),  # Inductor needs that kernel anyway
        (lambda x, w: F.linear(x, w) + x, []),
        (lambda x, w: F.silu(F.linear(x, w)) * F.linear(x, w.T.contiguous()), ["mul"]),
    ],
)
def test_inductor_is_charged_only_for_a_pass_that_it_cannot_avoid(function, passes, track, monkeypatch):
    made, real = [], races.rivals._one_pass
    monkeypatch.setattr(races.rivals, "_one_pass", lambda *given: made.append(step := real(*given)) or step)
    ours = Compiled(function)
    ours(*torch.randn(2, 32, 32).half())
    assert ours.rewrites and [*{each.func.__name__ for each in made}] == passes


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (lambda x, w: F.linear(x, w).relu(), {"options": {"max_autotune": True}}, "products of its own"),
        (lambda x, w: F.linear(x, w[:31]).relu(), {}, "may pad"),
        (lambda x, w: (x[None] @ w[None].mT).softmax(-1) @ w[None], {}, "may make SDPA"),
        (lambda x, w: fv.linear(x, w).relu(), {}, "one of our ops"),
    ],
)
def test_what_inductor_might_do_better_still_is_not_raced(function, settings, reason, track):
    ours = Compiled(function, **settings)
    ours(*torch.randn(2, 32, 32).half())
    assert not ours.rewrites and reason in ours.told


def llama():
    return zoo.text("llama", **zoo.GROUPED | {"num_hidden_layers": 2})


def mixtral():
    model = build_mixture("mixtral", num_local_experts=4)
    model.set_experts_implementation("grouped_mm")
    return model, zoo.padded_tokens() | {"use_cache": False}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("make", "way", "expected"),
    [
        (llama, Optimized, {"gated_linear + silu", "linear + residual", "rms_norm", "rotary"}),
        (llama, partial(Compiled, dynamic=True), {"gated_linear + silu", "attention + grouped heads"}),
        (mixtral, Optimized, {"moe + silu"}),
    ],
)
def test_a_models_layers_share_their_races(make, way, expected, track, path):
    model, inputs = make()
    right = model.eval()(**inputs)[0]
    ours = way(model.bfloat16())
    torch.testing.assert_close(ours(**inputs)[0].float()[0], right[0], atol=0.05, rtol=0.05)
    assert ours.rewrites >= expected, ours.told
    names = [each["rewrite"].partition(" at ")[0] for each in kept(path)]
    assert names.count("gated_linear + silu") <= 1
    assert {each["finding"] for each in kept(path) if each["rewrite"][:3] == "qkv"} == {
        "we have no kernel for it"
    }
    assert not [each for each in kept(path) if each["unfinished_in"] or "wrong" in each["finding"]]
    assert {backend for _, backend, _ in track.launches} == {"triton"}


@pytest.mark.thorough
def test_experts_that_lose_stay_on_their_own_code(track):
    (model, inputs), track.speed = mixtral(), lambda op, x: 0.5
    ours = Optimized(model.bfloat16().eval())
    ours(**inputs)
    track.launches.clear()
    ours(**inputs)
    assert not track.launches and not ours.rewrites and "moe + silu: on this GPU" in ours.told


def test_a_report_before_the_first_call_races_nothing_and_says_so(track):
    assert "the first call races" in Optimized(Mlp().half().eval()).told and not track.launches


@pytest.mark.skipif(not missing_gpu(), reason="needs Triton's interpreter")
def test_a_real_kernel_passes_the_check(monkeypatch, path):
    monkeypatch.setattr(stopwatch, "compare", lambda *_: [stopwatch.Seconds(2, 2), stopwatch.Seconds(1, 1)])
    assert run_mlp(Compiled).rewrites == GATED and kept(path)[0]["backend"] == "triton"


def test_a_kernel_that_wins_on_the_gpu_but_keeps_the_host_waiting_needs_a_cuda_graph(track, monkeypatch):
    monkeypatch.setattr(stopwatch, "compare", lambda *_: [stopwatch.Seconds(2, 2), stopwatch.Seconds(3, 1)])
    assert not run_mlp(Compiled).rewrites
    as_in_a_new_process()
    assert run_mlp(partial(Compiled, options={"triton.cudagraphs": True})).rewrites == GATED
