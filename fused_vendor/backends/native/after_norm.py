"""The streaming kernels with an RMSNorm of x folded in. See cpp/native_fused/gemm/input_norm.cuh."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines, extended, fields, gemm_launcher, params_class
from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.gemm_configs import CONFIGS, STREAMING, Streaming
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.op import Implementation, Launch, Variant
from fused_vendor.core.problems.after_norm import AfterNormProblem
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

# Every block normalises its own copy of x, which with more rows costs more than a launch. In float16 it also
# reads x twice.
MOST_ROWS = {torch.bfloat16: 32, torch.float16: 4}
# By the weights' bits. With 8, a taller tile's registers would leave no room for a second block.
TALLEST_TILES = {16: 32, 8: 16}
# Each of a head's many blocks would normalise x again.
MOST_COLUMNS = 65536
# What a kernel does while the one before it runs, by the ending of a configuration's name: how deep it
# prefetches weights into L2, in percent of the usual depth, and whether it loads its first stages too.
# "early" is wrong if the kernel before writes the weights, so only a caller who names it gets it.
STARTS = {"": (100, False), "_shallow": (35, False), "_deep": (250, False), "_early": (100, True)}
# Up to this size a weight in 16 bits starts "_shallow". A deeper prefetch slows the short launch before it.
SMALL_WEIGHT_BYTES = 16 * 2**20
_SETTINGS = (
    ("x_norm_weight", ctypes.c_void_p),
    *fields(ctypes.c_float, "x_norm_eps", "x_norm_offset"),
    *fields(ctypes.c_int32, "prefetch_percent", "loads_early"),
)


def most_rows(dtype: torch.dtype, weight_bits: int) -> int:
    return min(MOST_ROWS[dtype], TALLEST_TILES[weight_bits])


def _tiles(problem: AfterNormProblem) -> tuple[str, ...]:
    tallest = TALLEST_TILES[problem.gemm.weight_format.bits]
    return tuple(dict.fromkeys(each.tile for each in STREAMING if each.tokens <= tallest))


def split_ending(config: str) -> tuple[str, str]:
    """The product's own configuration, and the ending."""
    ending = max(filter(config.endswith, STARTS), key=len)
    return config.removesuffix(ending), ending


def _is_small(problem: AfterNormProblem) -> bool:
    product = problem.product
    gemms = [product] if isinstance(product, GemmProblem) else product.products
    weight_bytes = sum(2 * each.n * len(each.weights) * each.k for each in gemms)
    return problem.gemm.weight_format.bits == 16 and weight_bytes <= SMALL_WEIGHT_BYTES


def _with_norm(spec: build.BuildSpec, problem: AfterNormProblem) -> build.BuildSpec:
    dtype = problem.weight.dtype if problem.weight else problem.dtype
    macros = defines(norms_x=True, x_norm_dtype=dtype)
    return replace(spec, name=f"{spec.name}_after_{dtype_name(dtype)}_norm", defines=spec.defines + macros)


class NativeAfterNorm(Implementation[AfterNormProblem]):
    backend = "native"

    def __init__(self, product: Any) -> None:
        """`product` is the native implementation of the product alone."""
        self.product = product
        self.entries = tuple(each for each in product.entries if each[1] == Streaming.kernel)

    def decline(self, problem: AfterNormProblem) -> Decline | None:
        gemm, weight = problem.gemm, problem.weight
        if gemm.weight_format.bits not in TALLEST_TILES or problem.dtype not in MOST_ROWS:
            return Decline("unsupported_dtype", "it takes a 16-bit x, and weights in 16 or 8 bits")
        if gemm.m > (most := most_rows(problem.dtype, gemm.weight_format.bits)):
            return Decline("unsupported_shape", f"it takes at most {most} rows")
        if gemm.n > MOST_COLUMNS:
            return Decline("unsupported_shape", f"it takes at most {MOST_COLUMNS} columns")
        if gemm.k % 8 or not gemm.has_aligned_inputs or (weight and not weight.has_aligned_rows()):
            return Decline("unaligned", "x's rows and the norm's weight must start and end on 16 bytes")
        if declined := self.product.decline(problem.product):
            return declined
        return None if self.candidates(problem) else Decline("unsupported_shape", "no streaming tile fits")

    def candidates(self, problem: AfterNormProblem) -> Sequence[str]:
        tiles = _tiles(problem)
        return [name for name in self.product.configs(problem.product) if CONFIGS[name].tile in tiles]

    def configs(self, problem: AfterNormProblem) -> Sequence[str]:
        return [name + ending for ending in STARTS for name in self.candidates(problem)]

    def default_config(self, problem: AfterNormProblem) -> str:
        """What the product alone would take, if that streams."""
        name, tiles = self.product.default_config(problem.product), _tiles(problem)
        if CONFIGS[name].tile not in tiles:
            name = gemm_choice.fastest(problem.gemm, tiles).name
        return name + "_shallow" * _is_small(problem)

    def variant_of(self, problem: AfterNormProblem, config: str | None) -> Variant | None:
        return lambda sizes: gemm_choice.rounded_rows(sizes[1])

    def builds(self, problem: AfterNormProblem, config: str) -> Sequence[build.BuildSpec]:
        name, _ = split_ending(config)
        return [_with_norm(each, problem) for each in self.product.builds(problem.product, name)]

    def prepare(self, problem: AfterNormProblem, config: str) -> Launch:
        (name, ending), product = split_ending(config), problem.product

        def bind(spec: build.BuildSpec, params: Any, *, inputs: Sequence[str], **others: Any) -> Any:
            """The product's own launcher, with the norm's settings and its weight after all else."""
            base: Any = type(params)
            longer = extended(base, *_SETTINGS)
            settings = longer.from_buffer_copy(bytes(params).ljust(ctypes.sizeof(longer), b"\0"))
            settings.x_norm_eps, settings.x_norm_offset = problem.eps, problem.offset
            settings.prefetch_percent, settings.loads_early = STARTS[ending]
            inputs = [*inputs, "x_norm_weight"]
            return build.launcher(_with_norm(spec, problem), settings, inputs=inputs, **others)

        if isinstance(product, GemmProblem):
            params = CONFIGS[name].params(params_class(product), product)
            run: Callable[..., Any] = gemm_launcher(
                CONFIGS[name].spec(product), params, product, any_rows=True, bind=bind
            )
        else:
            run = self.product.prepare(product, name, bind).run
        return Launch(run, Streaming.kernel).at_any_size()
