"""Attention's three projections in one launch. See cpp/native_fused/qkv/sections.cuh."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fused_vendor import build
from fused_vendor.backends.abi import (
    Operand,
    decline_for_tensor_cores,
    defines,
    extended,
    fields,
    params_class,
)
from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.fp8_gemm import NativeFp8Gemm, as_multiplied
from fused_vendor.backends.native.fp8_quantize import Quantizer, after_quantizing
from fused_vendor.backends.native.gemm_configs import CONFIGS, is_fp8, scales_by_step
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Layout, Strided
from fused_vendor.core.op import Implementation, Launch, Variant
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.reasons import Decline

TILE_COLS = 128
HEAD_SIZES = (32, 64, 128)
TILES = (
    *[f"pingpong_{rows}x{TILE_COLS}" for rows in (192, 128, 64)],
    *[f"streaming_{tokens}x{TILE_COLS}" for tokens in (16, 32, 64)],
)
# Under this K the heads' epilogue outlasts the main loop, and teams twice as large shorten it.
SHORT_DEPTH = 3072
SHORT_TILES = (f"doubles_128x{TILE_COLS}", *TILES[2:])
FP8_TILES = ("cooperative_256x128", "cooperative_128x128", *TILES[2:])
SECTIONS = ("q", "k", "v")


def _of_each(field: str, sections: Sequence[str] = SECTIONS) -> list[str]:
    return [f"{section}.{field}" for section in sections]


# The field that each of the op's tensors goes to.
INPUTS = ("q.x", *_of_each("weight"), *_of_each("bias"), *_of_each("norm_weight", "qk"), "cos", "sin")
SCALES = ("q.x_scale", *_of_each("weight_scale"))
CACHE = (*_of_each("out", "kv"), "position")


@functools.cache
def _structures(gemm_params: Any) -> tuple[Any, Any]:
    section = extended(gemm_params, ("norm_weight", ctypes.c_void_p), ("head_stride", ctypes.c_int64))
    members = (
        *fields(section, *SECTIONS),
        *fields(Operand, "cos", "sin", "position"),
        *fields(ctypes.c_int64, "length", "slots"),
        ("eps", ctypes.c_double),
    )
    return section, extended(ctypes.Structure, *members)


def params_of(problem: QkvProblem, products: Sequence[GemmProblem], gemm_params: Any, config: Any) -> Any:
    """`products` are the problem's, as the kernel multiplies them."""
    section, structure = _structures(gemm_params)
    sections = [section(each, head_stride=problem.head_size or TILE_COLS) for each in products]
    values: dict[str, Any] = dict(zip(("cos", "sin"), map(Operand.of, problem.tables), strict=False))
    for each, cache in zip(sections[1:], problem.caches, strict=False):
        each.out.batch_stride, each.head_stride, each.out.row_stride, _ = cache.strides
        values["slots"] = cache.shape[2]
        if problem.is_paged:
            each.out.batch_rows, values["slots"] = cache.shape[2], cache.shape[0] * cache.shape[2]
    if problem.position:
        values["position"] = Operand(col_stride=sum(problem.position.strides))
    return config.params(structure, *sections, eps=problem.eps, **values)


def with_heads(spec: build.BuildSpec, problem: QkvProblem) -> build.BuildSpec:
    """A product's build, with the steps on its heads."""
    head_size = problem.head_size or TILE_COLS
    table, norm = [
        each[0].dtype if each else problem.dtype for each in (problem.tables, problem.norm_weights)
    ]
    pairs = "interleaved" if problem.interleaved else "halves"
    macros = defines(head_size=head_size, interleaved=problem.interleaved, table_dtype=table, norm_dtype=norm)
    name = f"{spec.name}_qkv{head_size}_{pairs}_{dtype_name(table)}_{dtype_name(norm)}"
    if problem.is_paged:
        name, macros = f"{name}_paged", macros + defines(paged=True)
    return replace(spec, name=name, defines=spec.defines + macros)


def launcher_options(problem: QkvProblem, parts: Sequence[str]) -> dict[str, Any]:
    """For `build.launcher`. `parts` are the fields of the tensors that a weight's format adds."""
    tables = zip(("cos", "sin"), problem.tables, strict=False)
    results = zip(_of_each("out")[: 1 if problem.caches else 3], problem.products, strict=False)
    return {
        "inputs": [*INPUTS, *parts, *CACHE * bool(problem.caches)],
        "outputs": {name: ((..., each.n), problem.dtype) for name, each in results},
        "rows": "q.m",
        "row_stride": "q.x.row_stride",
        "lengths": ["length", *[f"{name}.batch_rows" for name, each in tables if each.batch_rows]],
        "device_index": problem.device.index,
    }


def _tiles(problem: QkvProblem) -> tuple[str, ...]:
    """Those that the default is one of."""
    first = problem.products[0]
    return FP8_TILES if is_fp8(first) else SHORT_TILES if first.k < SHORT_DEPTH else TILES


def decline_sections(problem: QkvProblem) -> Decline | None:
    """The limits of sections.cuh, whatever the weights' format."""
    if problem.head_size not in (0, *HEAD_SIZES):
        return Decline("unsupported_shape", f"the head size must be one of {HEAD_SIZES}")
    if not all(each.n for each in problem.products):
        return Decline("unsupported_shape", "each weight must have a row")
    operands: tuple[Layout | Strided, ...] = (*problem.norm_weights, *problem.tables, *problem.caches)
    if not all(each.has_aligned_rows() for each in operands):
        return Decline("unaligned", "the norms' weights, the tables and the caches must have aligned rows")
    if problem.position and problem.position.strides == (0,):
        return Decline("unsupported_strides", "the positions must not be expanded")
    if problem.is_paged and problem.position:
        pages, _, page_size, _ = problem.caches[0].shape
        if not problem.position.meta().is_contiguous():
            return Decline("unsupported_strides", "the positions must be contiguous")
        if too_large := decline_extents(pages * page_size):
            return too_large
    for each in problem.products:
        if each.weight_format.transposed or each.n % 8 or (each.bias and not each.bias.has_aligned_rows(4)):
            return Decline(
                "unaligned", "the weights must be [N, K] with N a multiple of 8, and the biases aligned"
            )
    return None


def _decline_product(product: GemmProblem) -> Decline | None:
    if is_fp8(product) and scales_by_step(product):
        return Decline("unsupported_operand", "its FP8 scales must be per tensor or per row")
    return NativeFp8Gemm().decline(product) if is_fp8(product) else decline_for_tensor_cores(product)


class NativeQkv(Implementation[QkvProblem]):
    backend = "native"
    entries = (
        ("cpp/native_fused/qkv/tiled.cu", "tiled_gemm"),
        ("cpp/native_fused/qkv/streaming.cu", "streaming_gemm"),
    )

    def decline(self, problem: QkvProblem) -> Decline | None:
        return decline_sections(problem) or next(filter(None, map(_decline_product, problem.products)), None)

    def configs(self, problem: QkvProblem) -> Sequence[str]:
        whole = problem.as_one_product(TILE_COLS)
        tiles = FP8_TILES if is_fp8(whole) else (*TILES, *SHORT_TILES)
        return [name for name, each in CONFIGS.items() if each.tile in tiles and each.suits(whole)]

    def default_config(self, problem: QkvProblem) -> str:
        return gemm_choice.fastest(problem.as_one_product(TILE_COLS), _tiles(problem)).name

    def variant_of(self, problem: QkvProblem, config: str | None) -> Variant | None:
        return (
            None
            if config is None
            else gemm_choice.by_rows(problem.as_one_product(TILE_COLS), _tiles(problem))
        )

    def builds(self, problem: QkvProblem, config: str) -> Sequence[build.BuildSpec]:
        first = problem.products[0]
        product = as_multiplied(first, CONFIGS[config])
        dense = CONFIGS[config].spec(product)
        spec = with_heads(replace(dense, source=dense.source.replace("/gemm/", "/qkv/")), problem)
        return [spec] if product is first else [spec, Quantizer.of(first).spec]

    def prepare(self, problem: QkvProblem, config: str, bind: Any = None) -> Launch:
        """`bind` is as for `gemm_launcher`."""
        first, (spec, *quantizer) = problem.products[0], self.builds(problem, config)
        products = [as_multiplied(each, CONFIGS[config]) for each in problem.products]
        params = params_of(problem, products, params_class(first), CONFIGS[config])
        # In 16 bits the scales are None, so nothing is written to the field that stands in for them.
        scales = SCALES if first.weight_scale else ["q.x"] * len(SCALES)
        run = (bind or build.launcher)(spec, params, **launcher_options(problem, scales))
        launch = Launch(run, CONFIGS[config].kernel)
        return (after_quantizing(launch, first, [*INPUTS, "x_scale"]) if quantizer else launch).at_any_size()
