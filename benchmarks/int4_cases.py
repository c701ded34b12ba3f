"""The cases of suite `int4`. The yardstick is the bare product on 16-bit weights."""

from __future__ import annotations

from dataclasses import replace

from fused_vendor.tools.workloads import GemmWorkload

from .cases import gemm_case
from .moe_cases import GPT_OSS, Experts, moe_case


def _bare(m: int, n: int) -> GemmWorkload:
    return GemmWorkload(m, n, 4096, bias=False, scheme="group", format="int4")


_LAYERS = {"small": 4096, "large": 28672}  # an 8B model's output projection, and its gate and up together
_FEW = [(layer, n, m) for layer, n in _LAYERS.items() for m in (1, 16, 4096)]
_WORKLOADS = {
    **{f"{layer}-{m}": _bare(m, n) for layer, n in _LAYERS.items() for m in (1, 16, 64, 256, 4096)},
    **{f"{layer}-{m}-zeros": replace(_bare(m, n), symmetric=False) for layer, n, m in _FEW},
    **{f"{layer}-{m}-g32": replace(_bare(m, n), group_size=32) for layer, n, m in _FEW},
    **{f"residual-{m}": replace(_bare(m, 4096), residual=True) for m in (1, 4096)},
    **{f"gated-{m}": replace(_bare(m, 14336), activation="silu", gated=True) for m in (1, 4096)},
}
CASES = [
    *[gemm_case(f"int4-{name}", workload) for name, workload in _WORKLOADS.items()],
    *[
        moe_case(f"gpt-oss-{tokens}-mxfp4", GPT_OSS, tokens, scheme="group", format="mxfp4")
        for tokens in (1, 32, 4096)
    ],
    *[moe_case(f"gpt-oss-{tokens}", GPT_OSS, tokens) for tokens in (1, 4096)],
]
SMALL_CASES = [
    gemm_case("small-int4", replace(_bare(16, 128), k=256, group_size=32, symmetric=False)),
    moe_case("small-mxfp4-moe", Experts(4, 2, 64, 32, True), 16, scheme="group", format="mxfp4"),
]
