"""Suite `serving`: eager calls with no graph, in which every call has a batch size and length of its own."""

from __future__ import annotations

import copy
import functools
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import fused_vendor as fv
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.op import MakeTensor
from fused_vendor.runtime import usage
from fused_vendor.tools import accuracy, timing
from fused_vendor.tools.workloads import GemmWorkload, tensor_maker

from .cases import gemm_case
from .measure import Settings, build_ahead, timing_fields
from .measure_models import ERROR_OVER_EAGER

REPEATED = "repeated shape"
# cuDNN builds a plan for each new shape. That would hide every other cost, so servers switch it off.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Size = tuple[int, int]  # the batch size and the length


@dataclass(frozen=True)
class Rivals:
    inputs: Callable[[int, int], tuple[Any, ...]]  # the arguments of both, for a size
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    exact: Callable[..., Any] | None = None  # by default `eager`, on float64 arguments


@dataclass(frozen=True)
class ServingCase:
    name: str
    op: str
    detail: str
    build: Callable[[MakeTensor, Size], Rivals]  # for sizes up to the given one
    largest: Size = (16, 512)
    calls: int = 500  # that are timed, after as many that are not
    gemms: tuple[GemmWorkload, ...] = ()  # that it runs, whose kernels can be compiled ahead
    dtype: torch.dtype | None = None  # if it has its own

    def sizes(self, count: int) -> list[Size]:
        """Up to `count` in random order, the largest first. No two have the same number of rows."""
        batches, longest = self.largest
        every = [(batch, length) for batch in range(1, batches + 1) for length in range(2, longest + 1)]
        random.Random(0).shuffle(every)
        distinct = {batch * length: (batch, length) for batch, length in [self.largest, *every]}
        return list(distinct.values())[:count]


def _tokens(make: MakeTensor, largest: Size, width: int) -> Callable[[int, int], torch.Tensor]:
    """Dense [batch, length, width] views of one buffer."""
    buffer = make(largest[0] * largest[1], width)
    return lambda batch, length: buffer[: batch * length].view(batch, length, width)


def _padding(batch: int, length: int, device: torch.device) -> torch.Tensor:
    """True for the real tokens of sequences from half the length to all of it."""
    lengths = torch.linspace(length, (length + 1) // 2, batch, device=device)
    return torch.arange(length, device=device) < lengths[:, None]


def _linear(make: MakeTensor, largest: Size, width: int) -> Rivals:
    x, weight, bias = _tokens(make, largest, width), make(width, width, scale=width**-0.5), make(width)
    return Rivals(lambda *size: (x(*size), weight, bias), fv.linear, F.linear)


def _linear_with_epilogue(make: MakeTensor, largest: Size, width: int) -> Rivals:
    plain, gates = _linear(make, largest, width), make(largest[0], 1, width)
    residual = _tokens(make, largest, width)
    return Rivals(
        lambda batch, length: (*plain.inputs(batch, length), gates[:batch], residual(batch, length)),
        lambda x, weight, bias, gate, added: fv.linear(x, weight, bias, output_scale=gate, residual=added),
        lambda x, weight, bias, gate, added: added + gate * F.linear(x, weight, bias),
    )


def _gated_linear(make: MakeTensor, largest: Size, width: int) -> Rivals:
    x, weights = _tokens(make, largest, width), make(2, 4 * width, width, scale=width**-0.5).unbind()
    return Rivals(
        lambda *size: (x(*size), *weights),
        fv.gated_linear,
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
    )


def _mlp(make: MakeTensor, largest: Size, width: int) -> Rivals:
    x, scale = _tokens(make, largest, width), width**-0.5
    weights = make(4 * width, width, scale=scale), make(width, 4 * width, scale=scale / 2)
    return Rivals(
        lambda *size: (x(*size), *weights),
        lambda x, up, down: fv.mlp(x, up, down, activation="gelu", residual=x),
        lambda x, up, down: x + F.linear(F.gelu(F.linear(x, up)), down),
    )


def _layer_norm(make: MakeTensor, largest: Size, width: int) -> Rivals:
    x, vectors = _tokens(make, largest, width), (make(width), make(width))
    return Rivals(
        lambda *size: (x(*size), *vectors),
        fv.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
    )


def _rms_norm(make: MakeTensor, largest: Size, width: int) -> Rivals:
    x, weight = _tokens(make, largest, width), make(width)
    return Rivals(
        lambda *size: (x(*size), weight), fv.rms_norm, lambda x, weight: F.rms_norm(x, (width,), weight, 1e-6)
    )


def _attention(make: MakeTensor, largest: Size, width: int, *, padded: bool = False) -> Rivals:
    projections = [_tokens(make, largest, width) for _ in "qkv"]

    def inputs(batch: int, length: int) -> tuple[Any, ...]:
        q, k, v = (each(batch, length).unflatten(2, (-1, 64)).transpose(1, 2) for each in projections)
        return q, k, v, _padding(batch, length, q.device)[:, None, None] if padded else None

    return Rivals(inputs, fv.attention, F.scaled_dot_product_attention)


def _decode(make: MakeTensor, largest: Size, width: int) -> Rivals:
    """One query, on the part of a cache that is in use."""
    heads = width // 64
    q, cache = make(largest[0], 2 * heads, 1, 64), make(2, largest[0], heads, largest[1], 64)
    return Rivals(
        lambda batch, length: (q[:batch], *cache[:, :batch, :, :length]),
        fv.attention,
        functools.partial(F.scaled_dot_product_attention, enable_gqa=True),
    )


def _encoder(make: MakeTensor, largest: Size, width: int, layers: int) -> Rivals:
    import transformers

    like = make(1)
    config = transformers.BertConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers)
    with like.device:
        plain = transformers.AutoModel.from_config(config, dtype=like.dtype).eval()
    optimized, wide = copy.deepcopy(plain), copy.deepcopy(plain).float()
    fv.optimize(optimized)

    def inputs(batch: int, length: int) -> tuple[Any, ...]:
        mask = _padding(batch, length, like.device).long()
        return torch.randint(1, 1000, (batch, length), device=like.device) * mask, mask

    def hidden_states(model: Any) -> Callable[..., Any]:
        return lambda tokens, mask: model(input_ids=tokens, attention_mask=mask)[0]

    return Rivals(inputs, *map(hidden_states, (optimized, plain, wide)))


def _op_cases(width: int) -> Iterator[ServingCase]:
    def case(name: str, op: str, detail: str, build: Callable[..., Rivals], **fields: Any) -> ServingCase:
        return ServingCase(f"serving-{name}", op, detail, functools.partial(build, width=width), **fields)

    square, wide = f"{width} to {width}", f"{width} to {4 * width}"
    linear, up, down = _encoder_gemms(width)
    yield case("linear", "linear", f"{square}, bias", _linear, gemms=(linear,))
    detail = f"{square}, bias, a scale for each batch, residual"
    yield case("epilogue", "linear", detail, _linear_with_epilogue, gemms=(replace(linear, residual=True),))
    yield case("linear-fp32", "linear", f"{square}, bias", _linear, dtype=torch.float32)
    gated = replace(up, activation="silu", bias=False, gated=True)
    yield case("gated", "gated_linear", f"{wide}, silu", _gated_linear, gemms=(gated,))
    yield case("mlp", "mlp", f"{wide} and back, gelu, residual", _mlp, gemms=(up, down))
    yield case("layer-norm", "layer_norm", f"width {width}", _layer_norm)
    yield case("rms-norm", "rms_norm", f"width {width}", _rms_norm)
    heads = f"{width // 64} heads of 64"
    yield case("attention", "attention", heads, _attention)
    yield case("padded", "attention", f"{heads}, padding mask", functools.partial(_attention, padded=True))
    yield case("decode", "attention", f"one query, {heads} in the cache", _decode, largest=(1, 4096))


def _encoder_gemms(width: int) -> tuple[GemmWorkload, ...]:
    return (
        GemmWorkload(1, width, width),
        GemmWorkload(1, 4 * width, width, "gelu"),
        GemmWorkload(1, width, 4 * width, residual=True),
    )


def _model_case(name: str, width: int, layers: int) -> ServingCase:
    build, gemms = functools.partial(_encoder, width=width, layers=layers), _encoder_gemms(width)
    gemms += (replace(gemms[0], residual=True),)
    return ServingCase(f"serving-{name}", "model", "padded batches", build, (32, 256), 100, gemms)


CASES = [*_op_cases(768), _model_case("bert-base", 768, 12), _model_case("minilm", 384, 6)]
SMALL_CASES = [
    replace(case, largest=(3, 12), calls=4) for case in (*_op_cases(128), _model_case("small-bert", 96, 1))
]


def build_kernels(jobs: Sequence[tuple[ServingCase, torch.dtype]], settings: Settings) -> None:
    """Compiles side by side what the calls would otherwise compile one after another."""
    workloads = {
        (replace(gemm, m=rows), dtype)
        for case, dtype in jobs
        for gemm in case.gemms
        for rows in (*range(16, 512, 16), *range(512, case.largest[0] * case.largest[1] + 1, 64))
    }
    cases = [(gemm_case("", workload), dtype) for workload, dtype in workloads]
    build_ahead(cases, replace(settings, only_paths=["native"]))


def _counts() -> Counter[tuple[str, str]]:
    """The hits and the misses of each back end so far."""
    counts: Counter[tuple[str, str]] = Counter()
    for entry in usage.entries():
        counts.update({(entry["backend"], kind): entry[kind] for kind in ("hits", "misses")})
    return counts


def microseconds(
    paths: dict[str, Callable[..., Any]], calls: Iterable[tuple[Any, ...]], on_gpu: bool
) -> dict[str, list[tuple[float, float]]]:
    """For each path and call's arguments, the time until it returns, and until its result is there."""
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in paths}
    *others, last = paths
    for number, arguments in enumerate(calls):
        for name in [*others, last] if number % 2 else [last, *others]:
            wait()
            start = time.perf_counter()
            result = paths[name](*arguments)
            returned = time.perf_counter()
            wait()
            times[name].append((1e6 * (returned - start), 1e6 * (time.perf_counter() - start)))
            del result
    return times


def _error(case: ServingCase, rivals: Rivals, size: Size) -> tuple[float, str | None]:
    """Our largest error at that size, and why the result is wrong if it is."""
    arguments = rivals.inputs(*size)
    wide = tree_map_only(
        torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, arguments
    )
    result = rivals.ours(*arguments)
    exact = (rivals.exact or rivals.eager)(*wide).double()
    yardstick = accuracy.Yardstick(exact, rivals.eager(*arguments), result.dtype)
    errors, limit = yardstick.errors(result), max(ERROR_OVER_EAGER * yardstick.eager.norm, 1e-5)
    why = f"its norm-wise error is {errors.norm:.3g}, and the limit is {limit:.3g}"
    return errors.worst, None if errors.norm <= limit else why


def row_of(name: str, kind: str, times: Sequence[tuple[float, float]]) -> dict[str, Any]:
    host, whole = (timing.Timing(each) for each in zip(*times, strict=True))
    return {
        "path": name,
        "kind": kind,
        **timing_fields(whole),
        "host_us": round(statistics.fmean(host.samples), 2),
        "host_p50_us": round(host.p50, 2),
        "host_p99_us": round(host.p99, 2),
    }


@torch.no_grad()
@sdpa_kernel(SDPA_BACKENDS)
def measure_serving(case: ServingCase, dtype: torch.dtype, settings: Settings) -> dict[str, Any]:
    """One entry of a result file's `cases`."""
    torch.manual_seed(0)
    dtype, on_gpu = case.dtype or dtype, settings.device.kind != "cpu"
    rivals = case.build(tensor_maker(dtype, settings.device.torch_device), case.largest)
    name = "optimize" if case.op == "model" else "auto"
    paths = {
        name: rivals.ours,
        **({} if case.op == "model" else {REPEATED: rivals.ours}),
        "eager": rivals.eager,
    }

    timed = settings.samples or case.calls
    warm_up = 1 + (case.calls if settings.warmup is None else settings.warmup)
    *sizes, checked = case.sizes(warm_up + timed + 1)
    warm_up = min(warm_up, len(sizes) - 1)
    microseconds(paths, itertools.starmap(rivals.inputs, sizes[:warm_up]), on_gpu)
    before = _counts()
    times = microseconds(paths, itertools.starmap(rivals.inputs, sizes[warm_up:]), on_gpu)
    counts = _counts() - before

    worst, why_wrong = _error(case, rivals, checked)
    kinds = {name: "ours", REPEATED: "peer", "eager": "yardstick"}
    rows = {each: row_of(each, kinds[each], times[each]) for each in paths}
    rows[name] |= {
        "max_abs_error": worst,
        "backend": "+".join(sorted({backend for backend, _ in counts})),
        "plans": sum(count for (_, kind), count in counts.items() if kind == "misses"),
    }
    if why_wrong:
        rows = {"eager": rows["eager"]}
    return {
        "name": case.name,
        "op": case.op,
        "shape": "up to {}×{}".format(*case.largest),
        "detail": case.detail,
        "dtype": dtype_name(dtype),
        "flops": 0,
        "bytes": 0,
        "paths": sorted(rows.values(), key=lambda row: row["p50_us"]),
        "skipped": {},
        "wrong": {name: why_wrong} if why_wrong else {},
    }
