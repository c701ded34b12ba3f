"""Random shapes to fit on, and shapes from real models to validate on."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import replace

from fused_vendor.backends.native.gemm_cost import reaches_power_limit
from fused_vendor.tools.workloads import GemmWorkload

from ..suites import GEMM_WORKLOADS

MAX_FLOPS = 3e11
MAX_WEIGHTS = 1.5e8


def _projection(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k)


def _up(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k, "gelu")


def _down(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k, residual=True)


def _gated(m: int, n: int, k: int) -> GemmWorkload:
    return GemmWorkload(m, n, k, "silu", bias=False, gated=True)


HELD_OUT = {
    "MiniLM up": _up(4096, 1536, 384),
    "MiniLM down": _down(4096, 384, 1536),
    "BERT-base out, one text": _down(128, 768, 768),
    "BERT-base down, 4 texts": _down(512, 768, 3072),
    "BERT-large qkv": _projection(3072, 3072, 1024),
    "BERT-large down": _down(6144, 1024, 4096),
    "ViT-B up, one image": _up(197, 3072, 768),
    "ViT-B qkv": _projection(6304, 2304, 768),
    "ViT-H up": _up(4112, 5120, 1280),
    "SigLIP-so400m up": _up(2916, 4304, 1152),
    "SigLIP-so400m down": _down(729, 1152, 4304),
    "Whisper-large encoder down": _down(1500, 1280, 5120),
    "Whisper-large decoder up": _up(5, 5120, 1280),
    "GPT-2 XL up": _up(1024, 6400, 1600),
    "GPT-2 XL down, decode": _down(8, 1600, 6400),
    "Llama-3-8B qkv, decode": _projection(32, 6144, 4096),
    "Llama-3-8B down, decode": _down(64, 4096, 14336),
    "Llama-3-8B down, prefill": _down(2048, 4096, 14336),
    "Llama-2-7B gated, decode": _gated(1, 11008, 4096),
    "Llama-2-13B gated": _gated(256, 13824, 5120),
    "Llama-3-70B out, 8-way shard": _down(96, 8192, 1024),
    "Llama-3.2-1B gated, prefill": _gated(1000, 8192, 2048),
    "Qwen2-0.5B gated, decode": _gated(4, 4864, 896),
    "Qwen2-0.5B vocabulary": _projection(2, 151936, 896),
    "Qwen2-7B kv, decode": _projection(24, 1024, 3584),
    "Qwen2-7B out": _down(384, 3584, 3584),
    "Gemma-2-2B gated, decode": _gated(48, 9216, 2304),
    "Phi-3-mini qkv, prefill": _projection(777, 9216, 3072),
    "SDXL attention out": _down(8192, 640, 640),
    "Flux attention out": _down(4608, 3072, 3072),
}
_HELD_OUT_WEIGHTS = {(each.n, each.k) for each in HELD_OUT.values()}


def training_workloads() -> list[GemmWorkload]:
    """Decoders have few rows and round widths, which fall on DRAM's channels in their own way."""
    any_size = _of_any_size(300)
    odd = [replace(each, n=each.n + 1) for each in any_size if not (each.gated or each.transposed_weight)]
    return [*any_size, *odd[:24], *_of_decoders(130), *_of_transformers(400), *_ragged(80), *_shallow(30)]


def sustained_workloads() -> list[GemmWorkload]:
    """Those that are large enough to reach the power limit, the benchmark's among them."""
    plain = GemmWorkload(4096, 4096, 4096, bias=False)
    return [
        *_power_limited([*GEMM_WORKLOADS.values(), plain, *_of_any_size(300)])[:32],
        *_power_limited(_of_transformers(400))[:26],
        *_power_limited(_shallow(30))[:4],
    ]


def _power_limited(workloads: list[GemmWorkload]) -> list[GemmWorkload]:
    return [
        each for each in workloads if reaches_power_limit(each.m, each.n, each.k) and not each.fp32_residual
    ]


def _first_unseen(count: int, draw: Callable[[], GemmWorkload | None]) -> list[GemmWorkload]:
    """Distinct draws that share no weight's shape with a held-out one. None is a draw that was refused."""
    workloads: dict[GemmWorkload, None] = {}
    while len(workloads) < count:
        if (workload := draw()) and (workload.n, workload.k) not in _HELD_OUT_WEIGHTS:
            workloads[workload] = None
    return list(workloads)


def _if_affordable(workload: GemmWorkload, flops: float, outputs: float) -> GemmWorkload | None:
    weights = workload.n * workload.k * (1 + workload.gated)
    fits = weights <= MAX_WEIGHTS and 2 * workload.m * weights <= flops and workload.m * workload.n <= outputs
    return workload if fits else None


def _layers(m: int, hidden: int, wide: int) -> list[GemmWorkload]:
    """A block's attention output, its two ways up, and its way down."""
    return [_down(m, hidden, hidden), _up(m, wide, hidden), _gated(m, wide, hidden), _down(m, hidden, wide)]


def _log_uniform(generator: random.Random, low: int, high: int) -> float:
    return math.exp(generator.uniform(math.log(low), math.log(high)))


def _of_decoders(count: int) -> list[GemmWorkload]:
    generator = random.Random(1)
    hidden_sizes = (768, 1024, 1536, 2048, 3072, 4096, 4096, 5120, 8192)

    def draw() -> GemmWorkload | None:
        m, hidden = generator.choice((1, 8, 16, 32, 64, 128, 128, 256)), generator.choice(hidden_sizes)
        layers = _layers(m, hidden, int(hidden * generator.choice((3, 3.5, 4))))
        workload = generator.choice([layers[0], *layers])
        return workload if workload.n * workload.k <= MAX_WEIGHTS else None

    return _first_unseen(count, draw)


def _of_transformers(count: int) -> list[GemmWorkload]:
    """Their widths are not all round, and a few do not fill whole cache lines."""
    generator = random.Random(2)

    def draw() -> GemmWorkload | None:
        hidden = 128 * round(_log_uniform(generator, 3, 56))
        step = generator.choice((16, 64, 128, 128, 256, 256, 256))
        wide = step * round(hidden * generator.choice((2.7, 3, 3.5, 4, 4, 5.4)) / step)
        low, high = generator.choice([(1, 16), (1, 16), (16, 128), (128, 1024), (128, 1024), (700, 5000)])
        m = round(_log_uniform(generator, low, high))
        vocabulary = 128 * generator.randint(240, 1200)
        projected = generator.choice((3 * hidden, 3 * hidden, hidden * 3 // 2, vocabulary))
        layers = _layers(m, hidden, wide)
        workload = generator.choice([*layers, layers[-1], _projection(m, projected, hidden)])
        return _if_affordable(workload, flops=MAX_FLOPS / 2, outputs=5e7)

    return _first_unseen(count, draw)


def _ragged(count: int) -> list[GemmWorkload]:
    """A few hundred rows, and a K whose rows straddle cache lines."""
    generator = random.Random(3)

    def draw() -> GemmWorkload | None:
        m, n = round(_log_uniform(generator, 130, 900)), 128 * round(_log_uniform(generator, 6, 48))
        step = generator.choice((8, 16, 16, 32))
        k = step * round(_log_uniform(generator, 600, 7000) / step)
        return generator.choice((_projection, _up, _down, _down))(m, n, k) if k % 64 else None

    return _first_unseen(count, draw)


def _shallow(count: int) -> list[GemmWorkload]:
    """Many rows and a short K, as in small encoders and vision models."""
    generator = random.Random(4)

    def draw() -> GemmWorkload | None:
        m, k = round(_log_uniform(generator, 2000, 40000)), 64 * generator.randint(3, 8)
        form, widths = generator.choice(
            [(_up, (4, 5, 6)), (_up, (3, 4)), (_projection, (3,)), (_down, (1, 2))]
        )
        return form(m, k * generator.choice(widths), k)

    return _first_unseen(count, draw)


def _of_any_size(count: int) -> list[GemmWorkload]:
    generator = random.Random(0)

    def size(low: int, high: int, *steps: int) -> int:
        step = generator.choice(steps)
        return step * max(1, round(_log_uniform(generator, low, high) / step))

    def draw() -> GemmWorkload | None:
        m = size(
            *generator.choice([(2, 64, 1), (24, 256, 1, 32), (128, 2048, 1, 128), (1024, 20000, 1, 512)])
        )
        n, k = size(320, 24000, 64, 256, 512), size(256, 14000, 64, 256)
        gated = generator.random() < 0.18
        workload = GemmWorkload(
            m,
            n,
            k,
            activation="silu" if gated else generator.choice([None, None, "gelu", "gelu_tanh"]),
            residual=not gated and generator.random() < 0.4,
            transposed_weight=generator.random() < 0.1,
            gated=gated,
            fp32_residual=not gated and generator.random() < 0.08,
        )
        return _if_affordable(workload, flops=MAX_FLOPS, outputs=1e8)

    return _first_unseen(count, draw)
