"""The shortcuts that save the host time must decide as the general code does."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.triton import launch
from fused_vendor.build import loader
from fused_vendor.core import torch_private
from fused_vendor.runtime import observers, plan_cache, usage
from tests.models import zoo
from tests.support import GPU

pytestmark = pytest.mark.compile
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)]


@pytest.fixture
def binding(monkeypatch):
    monkeypatch.setattr(loader, "loaded_binding", loader._import_binding(*build.ensure([build.BINDING])))
    return loader.loaded_binding


def ones(*shape, **settings):
    return torch.ones(shape, **{"dtype": torch.bfloat16} | settings)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_signatures_differ_just_where_pythons_do(binding, device):
    x = ones(8, 8, device=device)
    tensors = [x, x.clone(), nn.Parameter(x, False), x.T, x.half(), x.cpu(), x.to("meta"), torch._neg_view(x)]
    tensors += [x[:4], x[4:], x[::2], x[:, :4], x[:, 4:], x[:, 1:5], x[None], x[0], x[0, 0], x[:0], None]
    calls = [(each,) for each in tensors] + [(x, None), (None, x), (x[0], x[0]), (x[0, 0], x)]
    pairs = {(binding.pack(each), plan_cache._signatures(each)) for each in calls}
    packed, in_python = map(set, zip(*pairs, strict=True))
    assert None not in packed and len(packed) == len(in_python) == len(pairs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.as_subclass(type("Special", (torch.Tensor,), {})),
        lambda x: x.to_sparse(),
        lambda x: torch.nested.nested_tensor([x, x[1:]]),
        lambda x: x.clone().requires_grad_(),
        lambda x: x.tolist(),
    ],
    ids=["subclass", "sparse", "nested", "grad", "list"],
)
def test_an_unusual_tensor_is_left_to_python(binding, make):
    tensors = ones(4, 4), make(ones(4, 4))
    assert binding.pack(tensors) is None


def inside(context):
    def run(function, x):
        with context():
            return function(x)

    return run


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x.clone()))


WAYS = {
    "plain": (inside(contextlib.nullcontext), True),
    "inference_mode": (inside(torch.inference_mode), True),
    "autocast": (inside(lambda: torch.autocast("cpu")), False),
    "dispatch mode": (inside(lambda: FlopCounterMode(display=False)), False),
    "jit": (lambda function, x: torch.jit.trace(function, x, check_trace=False), False),
    "vmap": (lambda function, x: torch.vmap(lambda row: function(x) + row)(x), False),
    "forward AD": (with_a_tangent, False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_a_call_that_torch_must_see_is_left_to_python(binding, way):
    (run, is_quick), answers = WAYS[way], []

    def function(x):
        answers.append(binding.pack((x,)))
        return x + 1

    run(function, ones(4, 4))
    assert [each is not None for each in answers] == [is_quick]


def test_a_plan_outlasts_the_loading_of_the_binding(binding, cold_plans, monkeypatch):
    monkeypatch.setattr(usage, "_records", {})
    for loader.loaded_binding in (None, binding, binding):
        fv.layer_norm(ones(2, 8))
    assert [(each["misses"], each["hits"]) for each in usage.entries()] == [(1, 2)]


@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_model_makes_the_same_calls_with_and_without_the_binding(binding, name, device, monkeypatch):
    model, inputs = zoo.build(name)
    model, inputs = model.to(device, torch.bfloat16), zoo.moved(inputs, device, torch.bfloat16)
    fv.optimize(model, force=True)
    zoo.run(model, inputs)
    outcomes = []
    for loader.loaded_binding in (None, binding):
        monkeypatch.setattr(usage, "_records", {})
        plan_cache.forget_plans()
        outcomes.append((zoo.run(model, inputs), usage.entries()))
    assert torch.equal(outcomes[0][0], outcomes[1][0]) and outcomes[0][1] == outcomes[1][1]


def test_tritons_c_function_gets_what_its_own_launcher_would_pass(monkeypatch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    seen, launcher = [], object.__new__(driver.CudaLauncher)
    sizes = dict.fromkeys(("global_scratch_size", "profile_scratch_size"), 0)
    alignments = dict.fromkeys(("global_scratch_align", "profile_scratch_align"), 1)
    vars(launcher).update(sizes, **alignments, launch_cooperative_grid="cooperative", launch_pdl="pdl")
    vars(launcher).update(launch=lambda *given: seen.append(given))
    # Later releases also read these, and ask for the active driver, which needs a GPU.
    vars(launcher).update(gsan_enabled=False, arg_annotations="annotations", kernel_signature="signature")
    monkeypatch.setattr(driver.triton.runtime, "driver", SimpleNamespace(active=None))
    monkeypatch.setattr(torch_private, "current_raw_stream", lambda _: "stream")
    kernel = SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")
    launch._launcher(kernel, 0)(7, ("x", "y"))
    launcher(7, 1, 1, "stream", "function", "metadata", None, None, None, "x", "y")
    assert seen[0] == seen[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_inert", [False, True])
def test_only_a_subclass_that_is_known_to_be_inert_is_passed_by(device, is_inert, monkeypatch):
    seen = []

    class Watching(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs or {})

    x, weight = torch.randn(2, 16, 16, device=device)
    watched = Watching(weight, requires_grad=False)
    monkeypatch.setattr(observers, "inert_subclasses", [Watching] * is_inert)
    result = torch.ops.fused_vendor.linear.default(x, watched, None, None, None, None, "auto", None)
    assert bool(seen) != is_inert
    assert torch.equal(result, fv.linear(x, weight))
