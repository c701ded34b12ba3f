"""The real C++ compiles, links and loads, with no serialised wgmma and hardly any spills."""

import ctypes
import re
from dataclasses import replace

import pytest
import torch

from fused_vendor import build
from fused_vendor.backends.cublaslt.gemm import CublasLtParams
from fused_vendor.backends.cutlass.fp8_gemm import CutlassFp8Params
from fused_vendor.backends.cutlass.gemm import CutlassParams
from fused_vendor.backends.native.gemm_configs import TILED, StreamingParams, TiledParams
from fused_vendor.backends.native.realign import RealignParams
from fused_vendor.backends.native.rows import RowParams
from fused_vendor.core.op import OPS
from fused_vendor.ops.rowwise import RowOp
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import GemmWorkload, problem_of, tensor_maker
from tests.support import H100

pytestmark = pytest.mark.compile
TRIVIAL_SPILL_BYTES = 64
FULL = GemmWorkload(4096, 4096, 4096, "gelu", residual=True, output_scale=True)
PARAMS = {
    "tiled.cu": TiledParams,
    "streaming.cu": StreamingParams,
    "gemm_sm90.cu": CutlassParams,
    "gemm_sm80.cu": CutlassParams,
    "gemm.cu": CublasLtParams,
    "realign.cu": RealignParams,
    "norm.cu": RowParams,
    "softmax.cu": RowParams,
}


def assert_clean(specs):
    assert specs
    for spec, library in zip(specs, build.ensure(specs), strict=True):
        log = library.with_suffix(".log").read_text()
        assert f"for '{spec.arch}'" in log
        assert not re.search(r"C75\d\d", log), log
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= TRIVIAL_SPILL_BYTES, spec.name
        params = CutlassFp8Params if "fp8" in spec.name else PARAMS[spec.source.split("/")[-1]]
        assert build.load_library(spec).fv_params_bytes() == ctypes.sizeof(params)


def builds(workload, backend, configs, dtype=torch.bfloat16, device=H100):
    problem, implementation = workload.problem(dtype, device), workload.op.implementation(backend)
    return list({spec: None for config in configs for spec in implementation.builds(problem, config)})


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
    _, copy = builds(replace(FULL, k=1001), "native", ["pingpong_128x192_c2x1"])
    assert_clean([copy])


@pytest.mark.parametrize("config", ["pingpong_128x192_c2x1", "sm80_128x128"])
def test_cutlass(config):
    assert_clean(builds(FULL, "cutlass", [config]))


def test_cutlass_in_fp8():
    assert_clean(builds(replace(FULL, scheme="row"), "cutlass", ["cooperative_128x128_c2x1"]))


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90", "sm_100"])
def test_cublaslt(gpu):
    assert_clean(builds(FULL, "cublaslt", [""], device=HARDWARE[gpu]))


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if isinstance(op, RowOp) and name != "bias_act"]
)
def test_native_rows(name):
    op = OPS[name]
    problems = [problem_of(op, sample, H100) for sample in op.samples(tensor_maker(torch.bfloat16, "meta"))]
    assert_clean(
        list({op.implementation("native").builds(each, "cluster4_t256")[0]: None for each in problems})
    )
