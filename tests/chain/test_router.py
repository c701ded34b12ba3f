"""A mixture's router, on the emulator and on a GPU."""

from dataclasses import replace

import pytest
import torch

from fused_vendor.backends.native.router import CLUSTERS
from fused_vendor.ops.router import ROUTER, TOP_EXPERTS
from tests.build.test_kernels_compile import assert_clean, launched
from tests.chain import routers
from tests.chain.layers import Layer, problem_of
from tests.chain.routers import GPT_OSS, MIXTRAL, ODD, QWEN3
from tests.emulator import SCHEDULES, emulated, launch_count
from tests.support import GPU, H100, HALF_DTYPES, Target, sample_of

pytestmark = pytest.mark.compile
LAYER = Layer("plain", k=264)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_launch_is_exact_on_integers(schedule):
    with emulated(sm_count=8, schedule=schedule):
        before = launch_count()
        routers.assert_exact(LAYER, 3, QWEN3, dtype=LAYER.dtype)
        routers.assert_exact(replace(LAYER, k=4200), 1, QWEN3, offset=1.0)  # a thread takes several pieces
        for router, config in zip(ODD, CLUSTERS, strict=True):
            routers.assert_exact(LAYER, 2, router, config)
        assert launch_count() == before + 5


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_few_experts(schedule):
    layer = replace(LAYER, dtype=torch.float16, norm_dtype=torch.float32)
    with emulated(sm_count=8, schedule=schedule):
        routers.assert_exact(layer, 2, MIXTRAL)
        routers.assert_exact(layer, 2, (3, 3, "softmax", False, True))  # some blocks have none


def test_odd_values():
    with emulated(sm_count=8):
        routers.assert_keeps_bad_values_to_their_tokens(LAYER)
        routers.assert_takes_any_logits(LAYER)


@pytest.mark.thorough
def test_many_tokens_take_three_launches():
    with emulated(sm_count=8):
        for tokens in (33, 40):  # the second resizes the plan
            before = launch_count()
            routers.assert_exact(LAYER, tokens, QWEN3)
            assert launch_count() == before + 3


def test_the_largest_kernel_does_not_spill():
    x, weight = LAYER.random(1, 264), LAYER.random(512, 264)
    problem = problem_of(ROUTER, (x, x[0].float(), weight, None, 0.0, 0.0, 8, "softmax", True, x.dtype), H100)
    assert_clean(launched(ROUTER.implementation("native"), problem, ["cluster2"]))


@pytest.mark.parametrize(("op", "name"), [(ROUTER, "many"), (TOP_EXPERTS, "sigmoid")])
def test_tracers_see_the_results_of_the_reference(op, name):
    arguments = sample_of(op, name, Target("torch", "cpu", torch.bfloat16).make).args
    operator = getattr(torch.ops.fused_vendor, op.name)
    torch.library.opcheck(operator, (*arguments, "auto", None), test_utils=("test_faketensor",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((0, "softmax", True, torch.float32), "top_k must be from 1"),
        ((9, "softmax", True, torch.float32), "top_k must be from 1"),
        ((2, "tanh", True, torch.float32), "scoring must be one of"),
        ((2, "softmax", True, torch.float16), "dtype must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TOP_EXPERTS.call(LAYER.random(2, 8), *options)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("router", "k"), [(QWEN3, 2048), (MIXTRAL, 4096), (GPT_OSS, 2880), (ODD[0], 7168)])
def test_real_routers_on_a_gpu(router, k, dtype):
    layer = Layer("plain", dtype=dtype, k=k, device=GPU)
    for config in CLUSTERS:
        routers.assert_exact(layer, 1, router, config, dtype)
        routers.assert_exact(layer, 32, router, config, offset=1.0)
    routers.assert_exact(layer, 500, router)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_odd_values_on_a_gpu(dtype):
    layer = replace(LAYER, dtype=dtype, device=GPU)
    routers.assert_keeps_bad_values_to_their_tokens(layer)
    routers.assert_takes_any_logits(layer, 1001)
