"""The named lists of cases."""

from __future__ import annotations

from dataclasses import replace

from fused_vendor.tools.workloads import GemmWorkload

from . import attention_cases, extras_cases, int4_cases, moe_cases
from .cases import Case, gemm_case, mlp_case, row_case


def headline_form(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k, "gelu_tanh", residual=True)


def _swiglu(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k, "silu", bias=False, gated=True)


GEMM_WORKLOADS = {
    "headline": headline_form(4096, 4096, 4096),
    "bert-up": GemmWorkload(16384, 3072, 768, "gelu"),
    "bert-down": GemmWorkload(16384, 768, 3072, residual=True),
    "vit-l-up": GemmWorkload(12608, 4096, 1024, "gelu"),
    "short-up": GemmWorkload(2048, 3072, 768, "gelu"),
    "gpt2-up": GemmWorkload(8192, 3072, 768, "gelu_tanh", transposed_weight=True),
    "flux-up": GemmWorkload(4096, 12288, 3072, "gelu_tanh"),
    **{f"decode-{m}": headline_form(m, 4096, 4096) for m in (512, 128, 16, 1)},
    "tiny": headline_form(16, 3072, 768),
    "llama-prefill": _swiglu(4096, 14336, 4096),
    "llama-decode": _swiglu(16, 14336, 4096),
}
AWKWARD_WORKLOADS = {
    "vocabulary-decode": GemmWorkload(7, 50257, 768, bias=False),
    "vocabulary-prefill": GemmWorkload(2048, 50257, 768, bias=False),
    "classes": GemmWorkload(256, 1001, 2048),
    "ragged-k": GemmWorkload(4096, 4096, 1000, "gelu"),
    "ragged-k-decode": GemmWorkload(16, 4096, 4104, "gelu"),
    "ragged-rows": GemmWorkload(729, 1152, 4304, residual=True),
    "ragged-rows-up": GemmWorkload(333, 4096, 1000, "gelu"),
    "short-k": GemmWorkload(12608, 1536, 384, "gelu"),
    "short-k-small": GemmWorkload(4096, 1536, 384, "gelu"),
    "patch-k": GemmWorkload(8224, 1024, 588),
    "odd-k": GemmWorkload(2048, 2048, 1001, "gelu", residual=True),
    "odd-k-decode": GemmWorkload(8, 4096, 1001, "gelu"),
    "odd-gated": _swiglu(2048, 2730, 1001),
    "autocast": GemmWorkload(8192, 1024, 4096, fp32_residual=True),
}
_FOR_FP8 = {
    **{name: GEMM_WORKLOADS[name] for name in ("headline", "bert-up", "flux-up", "llama-prefill")},
    "llama-down": GemmWorkload(4096, 4096, 14336, residual=True),
    **{name: GEMM_WORKLOADS[name] for name in ("decode-128", "decode-16", "llama-decode")},
}
ROW_SHAPES = {
    "layer_norm": [(16384, 768), (16384, 4096), (4096, 16384), (512, 131072)],
    "masked_softmax": [(49152, 512), (16384, 4096), (512, 131072)],
    "bias_act": [(16384, 3072)],
    "rms_norm": [(16384, 4096)],
    "add_layer_norm": [(16384, 768), (16384, 4096)],
    "add_rms_norm": [(16384, 4096)],
    "log_softmax": [(16384, 4096), (512, 131072)],
}

_MLP = mlp_case("mlp", 4096, 4096, 4096)
_GEMM = {name: gemm_case(name, workload) for name, workload in GEMM_WORKLOADS.items()}
_FP8 = [
    gemm_case(f"{name}-fp8-{scheme}", replace(workload, scheme=scheme))
    for name, workload in _FOR_FP8.items()
    for scheme in ("row", "block")
]
SUITES: dict[str, list[Case]] = {
    "default": [
        *[_GEMM[name] for name in ("headline", "bert-up", "decode-16", "llama-decode")],
        _FP8[0],
        _MLP,
        *[row_case(op, *shapes[0]) for op, shapes in ROW_SHAPES.items()],
        *attention_cases.DEFAULT_CASES,
        moe_cases.CASES[1],
    ],
    "gemm": [*_GEMM.values(), _MLP],
    "fp8": _FP8,
    "int4": int4_cases.CASES,
    "mlp": [_MLP],
    "rows": [row_case(op, *shape) for op, shapes in ROW_SHAPES.items() for shape in shapes],
    "awkward": [gemm_case(name, workload) for name, workload in AWKWARD_WORKLOADS.items()],
    "attention": attention_cases.CASES,
    "moe": moe_cases.CASES,
    "extras": extras_cases.CASES,
}

# What stands in for any suite where there is no GPU.
SMALL_CASES = [
    gemm_case("small-linear", headline_form(128, 128, 128)),
    gemm_case("small-gated", _swiglu(16, 256, 128)),
    gemm_case("small-fp8", replace(headline_form(32, 128, 256), scheme="block")),
    mlp_case("small-mlp", 64, 128, 256),
    *[row_case(op, 64, 256) for op in ROW_SHAPES],
    *attention_cases.SMALL_CASES,
    *moe_cases.SMALL_CASES,
    *int4_cases.SMALL_CASES,
    *extras_cases.SMALL_CASES,
]


def cases_of(suites: list[str], *, small: bool) -> list[Case]:
    cases = list({case.name: case for suite in suites for case in SUITES[suite]}.values())
    return [each for each in SMALL_CASES if any(each.op is case.op for case in cases)] if small else cases
