"""How a product with its norm chooses between one launch and two, and that the choice can be built."""

import re
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.native.after_norm import split_ending
from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.ops.after_norm import AFTER_NORM
from fused_vendor.runtime import dispatch, plan_cache
from fused_vendor.tools import accuracy
from tests.build.test_kernels_compile import assert_clean, launched
from tests.chain import layers
from tests.chain.layers import Layer, problem_of
from tests.emulator import emulated, launch_count
from tests.support import H100, Target

pytestmark = pytest.mark.compile


def call_of(layer, rows=3, **norm):
    return layer.call(layer.random(rows, layer.k), layer.random, layer.random(layer.k), 1e-6, **norm)


def stages(op, arguments, device=H100):
    return [each.name for each, _ in op.stages(problem_of(op, arguments, device))]


@pytest.mark.parametrize(
    ("layer", "rows", "expected"),
    [
        (Layer("plain"), 32, ["_rms_linear"]),
        (Layer("plain"), 33, ["rms_norm", "linear"]),
        (Layer("plain", k=100), 1, ["rms_norm", "linear"]),
        (Layer("plain", dtype=torch.float32), 1, ["rms_norm", "linear"]),
        (Layer("gated", dtype=torch.float16), 4, ["_rms_gated_linear"]),
        (Layer("gated", dtype=torch.float16), 5, ["rms_norm", "gated_linear"]),
        (Layer("gated", "block"), 16, ["_rms_fp8_gated_linear"]),
        (Layer("gated", "block", torch.float16), 16, ["rms_norm", "fp8_gated_linear"]),
        (Layer("gated", "block"), 17, ["_quantize_rows", "fp8_gated_linear"]),
        (Layer("gated", "block"), 33, ["_quantize_rows", "fp8_gated_linear"]),
        (Layer("qkv", "row"), 1, ["_rms_qkv_linear"]),
        (Layer("qkv", "row"), 500, ["_quantize_rows", "_qkv_linear"]),
    ],
    ids=str,
)
def test_the_row_count_chooses_the_launches(layer, rows, expected):
    assert stages(*call_of(layer, rows)) == expected


def test_other_gpus_and_machines_with_no_compiler_take_two_launches(monkeypatch):
    assert stages(*call_of(Layer("plain")), KNOWN_GPUS["sm_80"]) == ["rms_norm", "linear"]
    monkeypatch.setattr(build, "missing_tool", lambda: build.BuildError("nvcc_not_found", ""))
    assert stages(*call_of(Layer("plain", "row"), 99)) == ["rms_norm", "fp8_linear"]


def test_another_format_takes_the_norm_and_its_own_kernel():
    layer, op = Layer("plain", dtype=torch.float16), AFTER_NORM["mxfp4_linear"]
    x, norm_weight = layer.random(5, 128), layer.random(128)
    weight = fv.quantize(layer.random(48, 128), "group", format="mxfp4")
    tensors, options = dispatch.bind(op.product, x, weight)
    arguments = op.joined((*tensors, *options), norm_weight, 1e-6, 1.0)
    assert stages(op, arguments) == ["rms_norm", "mxfp4_linear"]
    if not torch.cuda.is_available():  # Triton's interpreter
        normed = fv.rms_norm(x, norm_weight.float() + 1, backend="triton")
        assert torch.equal(op.call(*arguments, backend="triton"), fv.linear(normed, weight, backend="triton"))


def test_the_tuner_is_never_offered_an_early_start():
    op, arguments = call_of(Layer("plain"))
    native, problem = op.implementation("native"), problem_of(op, arguments, H100)
    assert "streaming_16x64_k1_early" in native.configs(problem)
    assert not any("early" in each for each in (*native.candidates(problem), native.default_config(problem)))


@pytest.mark.parametrize(
    ("layer", "ending"),
    [
        (Layer("gated", k=1024, n=3072), "_shallow"),
        (Layer("gated", k=2048, n=3072), ""),
        (Layer("plain", "row"), ""),
    ],
    ids=str,
)
def test_only_small_weights_in_16_bits_start_shallow(layer, ending):
    op, arguments = call_of(layer)
    default = op.implementation("native").default_config(problem_of(op, arguments, H100))
    assert split_ending(default)[1] == ending


@pytest.mark.thorough
@pytest.mark.parametrize("layer", [Layer("plain"), Layer("plain", "block")], ids=str)
def test_one_family_of_plans_serves_every_row_count(layer):
    """The second of each pair of row counts resizes the first one's plan."""
    layer = replace(layer, k=256, n=64)
    op, (_, *others) = layer.call(layer.random(1, layer.k), layer.integers, layer.integers(layer.k), 0.0, 1.0)
    others[op.tensor_names.index("residual") - 1] = None
    with emulated(sm_count=4):
        for rows, launches in ((5, 1), (9, 1), (33, 2), (40, 2), (7, 1)):
            arguments, before = (layer.rows_of_known_rms(rows), *others), launch_count()
            result = op.call(*arguments)
            assert launch_count() == before + launches
            (exact,) = layers.in_float64(op, arguments)
            # A quantised x has a scale that is no power of two.
            torch.testing.assert_close(
                result, exact.bfloat16(), rtol=0, atol=1e-4 * (layer.scheme is not None)
            )
        assert len({id(plan) for _, _, plan in plan_cache._plans.values()}) == 2


@pytest.mark.parametrize(
    ("layer", "tile"),
    [
        (Layer("qkv", "row"), "16x128"),
        pytest.param(Layer("gated", "block"), "16x128", marks=pytest.mark.thorough),
        pytest.param(Layer("qkv"), "32x128", marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_largest_kernels_do_not_spill(layer, tile):
    op, arguments = call_of(layer)
    specs = launched(op.implementation("native"), problem_of(op, arguments, H100), [f"streaming_{tile}_k1"])
    assert_clean(specs)
    (log,) = [each.with_suffix(".log").read_text() for each in build.ensure([*specs])]
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]


@pytest.mark.parametrize("name", ["linear", "fp8_gated_linear", "_qkv_linear_into_cache"])
def test_tracers_see_the_results_of_the_reference(name):
    op = AFTER_NORM[name]
    arguments = next(op.samples(Target("torch", "cpu", torch.bfloat16).make)).args
    operator = getattr(torch.ops.fused_vendor, op.name)
    torch.library.opcheck(operator, (*arguments, "auto", None), test_utils=("test_faketensor",))
    assert len(accuracy.as_tuple(operator(*arguments, "auto", None))) == op.outputs


@pytest.mark.parametrize(
    ("weight", "eps", "offset", "message"),
    [
        (torch.ones(3).bfloat16(), 0.0, 0.0, "weight"),
        (None, -1.0, 0.0, "eps must be at least 0"),
        (None, 0.0, 1.0, "norm_offset must be 0"),
    ],
)
def test_a_bad_norm_is_refused(weight, eps, offset, message):
    layer = Layer("plain")
    op, arguments = layer.call(layer.random(2, layer.k), layer.random, weight, eps, offset)
    with pytest.raises(ValueError, match=message):
        op.call(*arguments)
