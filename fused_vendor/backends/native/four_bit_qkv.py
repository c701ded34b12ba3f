"""Attention's three projections on 4-bit weights, in one launch of our own Hopper kernels."""

from collections.abc import Sequence

from fused_vendor import build
from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.native import four_bit_configs, qkv
from fused_vendor.backends.native.four_bit_configs import CONFIGS, FourBitParams, Layer
from fused_vendor.backends.native.four_bit_gemm import (
    ENTRIES,
    after_ordering,
    as_multiplied,
    decline_products,
    has_order,
)
from fused_vendor.core.op import Implementation, Launch, Variant
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.reasons import Decline


def _layer(problem: QkvProblem) -> Layer:
    layer = Layer.of(problem.as_one_product(qkv.TILE_COLS), any(map(has_order, problem.products)))
    return layer._replace(can_stage=True, can_halve=False)  # threads store these results


class NativeFourBitQkv(Implementation[QkvProblem]):
    backend = "native"
    entries = tuple(("cpp/native_fused/packed/qkv.cu", name) for name in ENTRIES)

    def decline(self, problem: QkvProblem) -> Decline | None:
        whole = problem.as_one_product(qkv.TILE_COLS)
        if whole.k == 0:
            return Decline("empty_reduction", "K must be at least 1")
        return (
            decline_extents(whole.m, whole.n, whole.k)
            or qkv.decline_sections(problem)
            or decline_products(problem.products)
        )

    def configs(self, problem: QkvProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits(_layer(problem))]

    def default_config(self, problem: QkvProblem) -> str:
        return four_bit_configs.ranked(_layer(problem), problem.products[0].m)[0]

    def variant_of(self, problem: QkvProblem, config: str | None) -> Variant | None:
        return None if config is None else four_bit_configs.by_rows(_layer(problem))

    def builds(self, problem: QkvProblem, config: str) -> Sequence[build.BuildSpec]:
        spec = CONFIGS[config].spec(problem.products[0], _layer(problem).has_x_per_weight, "qkv.cu")
        return [qkv.with_heads(spec, problem)]

    def prepare(self, problem: QkvProblem, config: str) -> Launch:
        (spec,), format = self.builds(problem, config), problem.products[0].format
        assert format
        is_ordered = _layer(problem).has_x_per_weight
        products = [as_multiplied(each, is_ordered) for each in problem.products]
        fields = ["x" if kind == "order" else f"weight_{kind}" for kind in format.kinds]
        parts = [f"{section}.{field}" for section in qkv.SECTIONS for field in fields]
        params = qkv.params_of(problem, products, FourBitParams, CONFIGS[config])
        launch = Launch(
            build.launcher(spec, params, **qkv.launcher_options(problem, parts)), CONFIGS[config].kernel
        )
        if is_ordered:
            places = [at for at, part in enumerate(parts, len(qkv.INPUTS)) if part.endswith(".x")]
            launch = after_ordering(launch, places)
        return launch.at_any_size()
