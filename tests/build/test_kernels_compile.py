"""The real C++ compiles, links and loads, with no serialised wgmma and hardly any spills."""

import ctypes
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import moe_cases
from fused_vendor import build
from fused_vendor.backends.cublaslt.gemm import CublasLtParams
from fused_vendor.backends.cutlass.fp8_gemm import CutlassFp8Gemm
from fused_vendor.backends.cutlass.gemm import CutlassGemm
from fused_vendor.backends.native.gemm_configs import TILED
from fused_vendor.backends.native.realign import COPY_SPEC
from fused_vendor.backends.native.rows import RowParams
from fused_vendor.core.op import OPS
from fused_vendor.ops.adapted import ADAPTED
from fused_vendor.ops.fp8_result import INTO_FP8, QUANTIZE_ROWS
from fused_vendor.ops.normed_linear import NORMED_LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR_INTO_CACHE
from fused_vendor.ops.qkv_pages import QKV_LINEAR_INTO_PAGES
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker
from tests.build.machine_code import early_releases, kernels_of
from tests.support import H100, sample_of, thorough

pytestmark = pytest.mark.compile
TRIVIAL_SPILL_BYTES = 64
FULL = GemmWorkload(4096, 4096, 4096, "gelu", residual=True, output_scale=True)


def assert_clean(specs):
    """`specs` has the structure that Python fills in for each."""
    assert specs
    for (spec, params), library in zip(specs.items(), build.ensure([*specs]), strict=True):
        log = library.with_suffix(".log").read_text()
        assert f"for '{spec.arch}'" in log
        assert not re.search(r"C75\d\d", log), log
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= TRIVIAL_SPILL_BYTES, spec.name
        if "fp8" in spec.name and "streaming" in spec.name:  # its warps read the stages with their own loads
            assert not any(map(early_releases, kernels_of(library))), spec.name
        assert build.load_library(spec).fv_params_bytes() == ctypes.sizeof(params)


def launched(implementation, problem, configs):
    with mock.patch.object(build, "launcher") as launcher:
        for config in configs:
            implementation.prepare(problem, config)
    return dict(call.args[:2] for call in launcher.call_args_list)


def builds(workload, backend, configs, dtype=torch.bfloat16):
    return launched(workload.op.implementation(backend), workload.problem(dtype, H100), configs)


def specs_of(workload, backend, config, device=H100):
    """For the back ends that need a GPU to prepare a launch."""
    return workload.op.implementation(backend).builds(workload.problem(torch.bfloat16, device), config)


@pytest.mark.thorough
def test_every_plain_native_gemm():
    problem = FULL.problem(torch.bfloat16, H100)
    assert_clean(builds(FULL, "native", FULL.op.implementation("native").configs(problem)))


@pytest.mark.parametrize(
    "workload",
    [
        FULL,
        replace(FULL, transposed_weight=True),
        replace(FULL, fp32_residual=True),
        GemmWorkload(4096, 4096, 4096, "silu", gated=True),
    ],
    ids=["plain", "kn_weight", "fp32_out", "gated"],
)
def test_the_largest_native_kernels_of_each_form_in_float16(workload):
    problem = workload.problem(torch.float16, H100)
    tiles = sorted(
        (each for each in TILED if each.suits(problem)), key=lambda each: each.tile_m * each.tile_n
    )
    largest = {each.schedule: each.name for each in tiles}
    assert_clean(builds(workload, "native", [*largest.values(), "streaming_64x128_k1"], torch.float16))


def test_the_copy_of_unaligned_operands():
    specs = builds(replace(FULL, k=1001), "native", ["pingpong_128x192_c2x1"])
    assert COPY_SPEC in specs
    assert_clean(specs)


@pytest.mark.parametrize(
    ("scheme", "configs"),
    [
        ("row", ["cooperative_256x128_c1x2", "streaming_32x128_k1"]),
        ("block", ["cooperative_256x128_c1x2", "streaming_32x64_k1"]),
    ],
)
def test_the_largest_native_fp8_kernels(scheme, configs):
    assert_clean(builds(replace(FULL, scheme=scheme), "native", configs))


@pytest.mark.parametrize(
    ("op", "name", "configs"),
    [
        (QKV_LINEAR_INTO_CACHE, "halves", ["pingpong_192x128_c1x2", "streaming_16x128_k2"]),
        (QKV_LINEAR_INTO_PAGES, "halves", ["doubles_128x128_c1x2"]),
        (INTO_FP8["fp8_gated_linear"], "quantised", ["cooperative_256x128_c1x2"]),
        (QUANTIZE_ROWS, "group_1160_layer", ["rows"]),
        (NORMED_LINEAR, "layer_norm", ["pingpong_128x192_c1x2"]),
        pytest.param(ADAPTED["linear"], "gate", ["pingpong_128x208_c2x1"], marks=pytest.mark.thorough),
        pytest.param(
            QKV_LINEAR_INTO_PAGES,
            "halves",
            ["pingpong_192x128_c1x2", "streaming_16x128_k2"],
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["qkv", "short_qkv", "fp8_result", "quantised_norm", "folded_norm", "adapted", "paged"],
)
def test_the_kernels_of_private_ops(op, name, configs):
    arguments, count = sample_of(op, name, tensor_maker(torch.bfloat16, "meta")).args, len(op.tensor_names)
    problem = op.describe(H100, arguments[:count], arguments[count:])
    assert_clean(launched(op.implementation("native"), problem, configs))


@pytest.mark.parametrize("name", ["qwen3-8192", "qwen3-1-fp8"])
def test_native_experts(name):
    (case,) = [each for each in moe_cases.CASES if each.name == name]
    problem = problem_of(case.op, case.make_inputs(tensor_maker(torch.bfloat16, "meta"))[0], H100)
    native = case.op.implementation("native")
    assert_clean(launched(native, problem, [native.default_config(problem)]))


@pytest.mark.parametrize("config", ["pingpong_128x192_c2x1", "sm80_128x128"])
def test_cutlass(config):
    assert_clean(dict.fromkeys(specs_of(FULL, "cutlass", config), CutlassGemm.params))


@pytest.mark.thorough
def test_cutlass_in_fp8():
    specs = specs_of(replace(FULL, scheme="row"), "cutlass", "cooperative_128x128_c2x1")
    assert_clean(dict.fromkeys(specs, CutlassFp8Gemm.params))


@pytest.mark.parametrize("gpu", ["sm_90", *thorough("sm_80", "sm_100")])
def test_cublaslt(gpu):
    assert_clean(dict.fromkeys(specs_of(FULL, "cublaslt", "", HARDWARE[gpu]), CublasLtParams))


@pytest.mark.parametrize(
    "name",
    ["add_layer_norm", "masked_softmax", *thorough("layer_norm", "rms_norm", "add_rms_norm", "log_softmax")],
)
def test_native_rows(name):
    op = OPS[name]
    problems = [problem_of(op, sample, H100) for sample in op.samples(tensor_maker(torch.bfloat16, "meta"))]
    assert_clean(
        {op.implementation("native").builds(each, "cluster4_t256")[0]: RowParams for each in problems}
    )
