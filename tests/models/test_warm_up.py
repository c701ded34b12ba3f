"""After `warm_up`, no batch size or length needs another kernel."""

import itertools
import random
import threading

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_vendor as fv
from fused_vendor import build, extras  # noqa: F401 (importing the extras registers their ops)
from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.backends.triton import launch
from fused_vendor.cli.build import specs_for
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.models import warming
from fused_vendor.ops.attention import ATTENTION
from fused_vendor.ops.convolution import STEM
from fused_vendor.ops.normed_linear import NORMED_LINEAR
from fused_vendor.ops.packed_attention import PAGED_ATTENTION, VARLEN_ATTENTION
from fused_vendor.runtime import plan_cache, planning
from fused_vendor.runtime.dispatch import bind
from fused_vendor.runtime.torch_ops import DEFINED
from fused_vendor.tools.workloads import tensor_maker
from tests.compile import zoo
from tests.support import GPU, H100

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_hidden_layers": 1}
FAMILIES = {"bert": {}, "gemma3_text": {"head_dim": 128, "vocab_size": 1000}, "mixtral": {"vocab_size": 1000}}
EVERY_OP = [*DEFINED.values()]  # before any test adds its own


def optimized(family, device):
    with torch.device(device):
        model = zoo.transformer(family, **SIZES | FAMILIES[family]).bfloat16().eval()
    fv.optimize(model)
    return model


def tokens(device, batch, length):
    return torch.zeros(batch, length, dtype=torch.long, device=device)


def random_sizes(count):
    generator = random.Random(0)
    return [(generator.choice([1, 1, 2, 5, 32]), int(512 ** generator.random())) for _ in range(count)]


def kernels(problem, choice):
    implementation = choice.implementation
    if implementation.backend != "triton":
        return set(implementation.builds(problem, choice.config))
    calls = implementation.kernel_calls(problem, choice.config)
    return {str((each.kernel, each.signature(), each.options)) for each in calls}


def kernels_needed(call, device):
    specs, others = warming.needs(call, device)
    return specs.union(*[kernels(*each) for each in others])


@pytest.fixture
def any_back_end(monkeypatch):
    for backend in KERNEL_BACKENDS.values():
        monkeypatch.setattr(backend, "obstacle", lambda *_, **__: None)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("any_back_end")
def test_on_an_h100_other_sizes_would_need_nothing_more(family, monkeypatch):
    """The model is on the meta device, so this follows the choices and builds nothing."""
    model = optimized(family, "meta")

    def calls(*size):
        mask = torch.ones(size[0], 1, size[1], size[1], dtype=torch.bool, device="meta")
        return [
            call
            for call, _ in warming.rehearse(
                model, tokens("meta", *size), attention_mask=mask, use_cache=False
            )
        ]

    ready = set()
    for call in calls(1, 7):
        ready |= kernels_needed(call, H100)
    assert any(isinstance(each, build.BuildSpec) for each in ready)

    monkeypatch.setattr(warming, "at_every_size", lambda op, tensors: [tensors])
    for size in random_sizes(25):
        for call in calls(*size):
            for problem, choice in warming._choices(call, H100):
                assert kernels(problem, choice) <= ready, (size, call[0].name, choice.config)


@pytest.mark.usefixtures("any_back_end")
def test_every_op_that_a_model_can_call_is_warmed():
    assert {STEM, NORMED_LINEAR} <= {*EVERY_OP}  # their plans serve one size only
    for op in EVERY_OP:
        sample = next(op.samples(tensor_maker(torch.bfloat16, "meta")))
        arguments = bind(DEFINED["conv1d"] if op is STEM else op, *sample.args, **sample.kwargs)
        calls = [(op, *arguments, each.backend, None) for each in op.implementations]
        assert any(any(warming.needs(call, H100)) for call in calls), op.name


@pytest.mark.parametrize("chosen", ["auto", "triton"])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.usefixtures("any_back_end")
def test_one_decode_step_warms_attention_for_every_cache(is_masked, chosen, monkeypatch):
    make = tensor_maker(torch.bfloat16, "meta")

    def step(batch, keys):
        mask = make(batch, 1, 1, keys) > 0 if is_masked else None
        return fv.attention(
            make(batch, 32, 1, 128),
            make(batch, 8, keys, 128),
            make(batch, 8, keys, 128),
            mask,
            backend=chosen,
        )

    def needed(*size):
        ((call, _),) = warming.rehearse(step, *size)
        return kernels_needed(call, H100)

    ready = needed(2, 9)
    assert 0 < len(ready) < 40
    monkeypatch.setattr(warming, "at_every_size", lambda op, tensors: [tensors])
    for batch, length in random_sizes(200):
        assert needed(batch, 7 * length + 1) <= ready, (batch, length)


@pytest.mark.parametrize("chosen", ["auto", "triton"])
@pytest.mark.parametrize("group", [1, 3, 5, 8, 12])
@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
@pytest.mark.usefixtures("any_back_end")
def test_one_call_warms_attention_for_any_number_of_queries(layout, group, chosen, monkeypatch):
    make = tensor_maker(torch.bfloat16, "meta")

    def call_of(batch, queries):
        q, k = make(batch, queries, 2 * group, 128), make(batch, 4096, 2, 128)
        offsets, rows, keys = make(batch + 1).int(), q.flatten(0, 1), k.flatten(0, 1)
        if layout == "dense":
            return ATTENTION, *[each.transpose(1, 2) for each in (q, k, k)]
        if layout == "packed":
            return VARLEN_ATTENTION, rows, keys, keys, offsets, offsets, queries, 4096
        pages, table, lengths = k.view(-1, 16, 2, 128), make(batch, 256).int(), make(batch).int()
        return PAGED_ATTENTION, rows, pages, pages, table, offsets, lengths, queries

    def needed(*size):
        op, *arguments = call_of(*size)
        call = (op, *bind(op, *arguments), chosen, None)
        return kernels_needed(call, H100)

    ready = needed(1, 2)
    assert 0 < len(ready) < 40
    monkeypatch.setattr(warming, "at_every_size", lambda op, tensors: [tensors])
    monkeypatch.setattr(warming, "with_every_hint", lambda op, options: [options])
    for size in itertools.product((1, 3, 200), (*range(1, 19), 33, 700)):
        assert needed(*size) <= ready, size


def padding(make, batch, queries, keys):
    return make(batch, 1, 1, keys) > 0


def by_query(make, batch, queries, keys):
    return make(batch, 1, queries, keys) > 0


def added(make, batch, queries, keys):
    return make(1, 8, queries, keys)


def cut_from_a_wider_one(make, batch, queries, keys):
    return (make(5000, 10_004) > 0)[:queries, :keys]


@pytest.mark.parametrize(
    ("masked", "settings", "device"),
    [
        (None, {"backend": "triton"}, H100),
        (None, {"causal": True}, H100),
        (by_query, {}, H100),
        (by_query, {"backend": "triton"}, H100),
        (padding, {"window": (100, 0)}, KNOWN_GPUS["sm_80"]),
        (added, {}, H100),
        pytest.param(cut_from_a_wider_one, {"backend": "triton"}, H100, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.usefixtures("any_back_end")
def test_one_prompt_warms_attention_for_every_length_and_batch(masked, settings, device, monkeypatch):
    make, generator = tensor_maker(torch.bfloat16, "meta"), random.Random(0)

    def needed(batch, queries, keys):
        q, k = make(batch, queries, 8, 64).transpose(1, 2), make(batch, keys, 2, 64).transpose(1, 2)
        mask = masked and masked(make, batch, queries, keys)
        call = (ATTENTION, *bind(ATTENTION, q, k, k, mask, **settings), settings.get("backend", "auto"), None)
        return kernels_needed(call, device)

    def length():
        return max(1, int(4096 ** generator.random()) & -(2 ** generator.choice([0, 0, 0, 3, 6])))

    ready = needed(1, 7, 7)
    assert 0 < len(ready) < 100
    monkeypatch.setattr(warming, "at_every_size", lambda op, tensors: [tensors])
    for _ in range(150):
        batch, queries = int(200 ** generator.random()), length()
        size = batch, queries, generator.choice([queries, queries + length(), length()])
        assert needed(*size) <= ready, size


def planned_with(libraries, monkeypatch, function, rows):
    """The plan of a call on an H100, where nothing else can be built."""

    def launcher(spec, *_, **__):
        if spec not in libraries:
            raise build.BuildError("nvcc_not_found", spec.name)
        return lambda *_: None

    ((call, _),) = warming.rehearse(function, rows)
    with monkeypatch.context() as patch:
        patch.setattr(build, "launcher", launcher)
        patch.setattr(planning, "facts_of", lambda _: H100)
        return planning.make_plan(*call, None)


@pytest.mark.usefixtures("any_back_end")
def test_an_mlp_with_block_scales_is_warmed_whole_and_can_do_without_its_joint_kernel(monkeypatch):
    make = tensor_maker(torch.bfloat16, "meta")
    weights = fv.quantize(make(2816, 1024), "block"), fv.quantize(make(1024, 2816), "block")

    def mlp(rows):
        return fv.mlp(make(rows, 1024), *weights)

    ((call, _),) = warming.rehearse(mlp, 7)
    monkeypatch.setattr(build, "missing_tool", lambda: None)
    warmed, in_a_wheel = warming.needs(call, H100)[0], {*specs_for("native", torch.bfloat16, H100, [])}
    for libraries, launches in ((warmed, 3), (in_a_wheel, 4)):
        plan = planned_with(libraries, monkeypatch, mlp, 4096)
        assert (plan.backend, plan.launch.launches) == ("native", launches)
    monkeypatch.setattr(build, "missing_tool", lambda: build.BuildError("nvcc_not_found", "Get nvcc."))
    assert warming.needs(call, H100)[0] <= in_a_wheel


@pytest.mark.gpu
def test_a_graph_that_is_captured_meanwhile_gets_our_kernels():
    """`generate` captures one if its cache is static."""
    x, plans = torch.ones(64, 64, device=GPU, dtype=torch.bfloat16), []

    def captures():
        plans.append(fv.explain(fv.linear, x, x))
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            plans.append(fv.explain(fv.linear, x, x))

    fv.warm_up(captures)
    assert [each.backend for each in plans] == ["torch", "native"]


def test_the_model_runs_once_and_a_failure_leaves_nothing_behind(calls):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval()
    fv.optimize(model)
    fv.warm_up(model, input=torch.randn(2, 8))
    assert len(calls) == 1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fv.warm_up(model, torch.randn(2, 7))
    assert threading.get_ident() not in plan_cache.rehearsals
    with pytest.raises(TypeError, match="model must be callable, got dict"):
        fv.warm_up({})


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_thousand_calls_then_build_nothing(family, monkeypatch):
    model = optimized(family, GPU)
    fv.warm_up(model, tokens(GPU, 1, 7))
    loaded = len(launch._loaded)
    monkeypatch.setattr(
        build.builder, "_build_all", lambda missing: pytest.fail(f"{missing} had to be built")
    )
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN would plan each length
        for size in random_sizes(1000):
            model(tokens(GPU, *size))
    assert len(launch._loaded) == loaded
