"""Races the decode chain against the launches that it replaces: whole layers, heads and routers."""

from __future__ import annotations

import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tabulate import tabulate

import fused_vendor as fv
from fused_vendor.backends.native.after_norm import STARTS, split_ending
from fused_vendor.backends.native.router import CLUSTERS
from fused_vendor.cli import console
from fused_vendor.cli.arguments import parse_device
from fused_vendor.cli.console import CommandError, show
from fused_vendor.cli.parser import Parser
from fused_vendor.core.device import DeviceFacts, facts_of, missing_gpu
from fused_vendor.core.op import MakeTensor
from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR_INTO_CACHE, Arguments
from fused_vendor.ops.router import ROUTER, TOP_EXPERTS
from fused_vendor.runtime import dispatch
from fused_vendor.tools import timing
from fused_vendor.tools.workloads import tensor_maker

APART, EPS, KEYS = "apart", 1e-6, 320
SCHEDULE = timing.Schedule(rounds=7, round_ms=4)
# Each way rounds in its own places, and a layer has five steps. A wrong kernel is off by far more.
MOST_DIFFERENCE = 0.03
Paths = dict[str, Callable[[], torch.Tensor]]


class Step:
    """A product and the norm before it."""

    def __init__(self, product: Any, arguments: Sequence[Any], norm_weight: torch.Tensor) -> None:
        self.op, self.others, self.norm_weight = after_norm(product), arguments[1:], norm_weight
        given, count = self.op.joined(arguments, norm_weight, EPS), len(self.op.tensor_names)
        problem = self.op.describe(facts_of(norm_weight.device), given[:count], given[count:])
        is_folded = len(self.op.stages(problem)) == 1
        native: Any = self.op.implementation("native")
        self.default = native.default_config(problem) if is_folded else None
        self.configs = native.candidates(problem) if is_folded else []

    @classmethod
    def of(cls, op: Any, norm_weight: torch.Tensor, x: torch.Tensor, *weights: Any) -> Step:
        tensors, options = dispatch.bind(op, x, *weights)
        product = op.in_format[weights[0].format] if isinstance(weights[0], fv.Quantized) else op
        return cls(product, (*tensors, *options), norm_weight)

    def __call__(self, x: torch.Tensor, config: str | None) -> Any:
        if config == APART:
            op, arguments = self.op.product, (fv.rms_norm(x, self.norm_weight, EPS), *self.others)
            count = len(op.tensor_names)
            return dispatch.call(op, arguments[:count], arguments[count:], "auto", None)
        arguments = self.op.joined((x, *self.others), self.norm_weight, EPS)
        return self.op.call(*arguments, backend="native" if config else "auto", config=config)


def _ways(run: Callable[..., torch.Tensor], every_config: bool, **steps: Step) -> Paths:
    """`run` takes a configuration for each step, by its name."""
    ways: dict[str, dict[str, Any]] = {APART: dict.fromkeys(steps, APART), "chain": dict.fromkeys(steps)}
    if all(each.default for each in steps.values()):
        for ending in STARTS:
            started = {name: split_ending(str(each.default))[0] + ending for name, each in steps.items()}
            ways[f"chain{ending or '_usual'}"] = started
    for name, step in steps.items():
        for config in [*[APART] * (len(steps) > 1), *step.configs * every_config]:
            ways[f"{name} {config}{' (default)' * (config == step.default)}"] = ways["chain"] | {name: config}
    return {name: functools.partial(run, **configs) for name, configs in ways.items()}


@dataclass(frozen=True)
class Layer:
    width: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    in_fp8: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def weight_bytes(self) -> int:
        rows = 3 * self.inner + 2 * (self.heads + self.key_heads) * self.head_size
        return rows * self.width * (1 if self.in_fp8 else 2)

    def _weight(self, make: MakeTensor, n: int, k: int) -> Any:
        weight = make(n, k, scale=k**-0.5)
        return fv.quantize(weight, "row") if self.in_fp8 else weight

    def _qkv(self, make: MakeTensor, x: torch.Tensor, caches: torch.Tensor) -> Step:
        counts = self.heads, self.key_heads, self.key_heads
        weights = [self._weight(make, count * self.head_size, self.width) for count in counts]
        cos, sin = make(2, 1, 1, self.head_size).tanh()
        given = Arguments(x, *[each.data for each in weights])._replace(
            cos=cos, sin=sin, k_cache=caches[0], v_cache=caches[1], position=torch.tensor(7, device=x.device)
        )
        if self.in_fp8:
            given = given._replace(
                q_scale=weights[0].scale, k_scale=weights[1].scale, v_scale=weights[2].scale
            )
        op = QKV_LINEAR_INTO_CACHE
        return Step(op, (*op.tensors(given), self.head_size, EPS, False, None), make(self.width))

    def paths(self, make: MakeTensor, rows: int, attention: str, every_config: bool) -> Paths:
        x, caches = make(rows, 1, self.width), make(2, rows, self.key_heads, KEYS, self.head_size)
        gate, up = [self._weight(make, self.inner, self.width) for _ in range(2)]
        out = self._weight(make, self.width, self.heads * self.head_size)
        down = self._weight(make, self.width, self.inner)
        first, second = self._qkv(make, x, caches), Step.of(GATED_LINEAR, make(self.width), x, gate, up)

        def run(qkv: str | None, gated: str | None) -> torch.Tensor:
            q = first(x, qkv).view(rows, self.heads, 1, self.head_size)
            attended = fv.attention(q, caches[0], caches[1], backend=attention).reshape(rows, 1, -1)
            middle = fv.linear(attended, out, residual=x)
            return fv.linear(second(middle, gated), down, residual=middle)

        return _ways(run, every_config, qkv=first, gated=second)


@dataclass(frozen=True)
class Head:
    width: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def weight_bytes(self) -> int:
        return 2 * self.width * self.vocabulary

    def paths(self, make: MakeTensor, rows: int, attention: str, every_config: bool) -> Paths:
        x = make(rows, self.width)
        step = Step.of(LINEAR, make(self.width), x, make(self.vocabulary, self.width, scale=self.width**-0.5))
        return _ways(lambda head: step(x, head), every_config, head=step)


@functools.cache
def _inductors_choice() -> Callable[..., Any]:
    return torch.compile(TOP_EXPERTS.reference, dynamic=False)


@dataclass(frozen=True)
class Router:
    width: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def weight_bytes(self) -> int:
        return 2 * self.width * self.experts

    def paths(self, make: MakeTensor, rows: int, attention: str, every_config: bool) -> Paths:
        """Each gives the experts' weights. Their ids may differ where logits are nearly equal."""
        x, norm_weight = make(rows, self.width), make(self.width)
        weight, choice = make(self.experts, self.width, scale=self.width**-0.5), (self.top_k, "softmax", True)

        def apart(choose: Callable[..., Any]) -> torch.Tensor:
            return choose(fv.linear(fv.rms_norm(x, norm_weight, EPS), weight), *choice, self.dtype)[0]

        def chain(config: str | None) -> torch.Tensor:
            arguments = x, norm_weight, weight, None, EPS, 0.0, *choice, self.dtype
            return ROUTER.call(*arguments, backend="native" if config else "auto", config=config)[1]

        clusters = CLUSTERS if facts_of(x.device).is_hopper else ()
        return {
            APART: lambda: apart(_inductors_choice() if x.is_cuda else TOP_EXPERTS.reference),
            "three launches": lambda: apart(TOP_EXPERTS.call),
            "chain": lambda: chain(None),
            **{f"chain {each}": functools.partial(chain, each) for each in clusters},
        }


Block = Layer | Head | Router
_LLAMA = Layer(4096, 14336, 32, 8, 128)
_BLOCKS: dict[str, Block] = {
    "qwen3-0.6b": Layer(1024, 3072, 16, 8, 128),
    "llama-1b": Layer(2048, 8192, 32, 8, 64),
    "llama-8b": _LLAMA,
    "llama-8b-fp8": replace(_LLAMA, in_fp8=True),
    "qwen3-0.6b-head": Head(1024, 151936),
    "qwen3-moe-router": Router(2048, 128, 8),
    "mixtral-router": Router(4096, 8, 2),
    "gpt-oss-router": Router(2880, 32, 4),
}
CASES = {
    **{f"{name}-{rows}": (block, rows) for name, block in _BLOCKS.items() for rows in (1, 16, 32)},
    **{f"llama-8b-float16-{rows}": (replace(_LLAMA, dtype=torch.float16), rows) for rows in (1, 4)},
}
SMALL_CASES: dict[str, tuple[Block, int]] = {
    "small-layer": (Layer(128, 64, 2, 1, 64), 2),
    "small-layer-fp8": (Layer(128, 64, 2, 1, 64, in_fp8=True), 1),
    "small-head": (Head(128, 80), 3),
    "small-router": (Router(128, 8, 2), 3),
}


def wrong_among(paths: Paths) -> list[str]:
    expected = paths[APART]().double()
    differences = {name: (run() - expected).norm() / expected.norm() for name, run in paths.items()}
    return [name for name, difference in differences.items() if not difference <= MOST_DIFFERENCE]


def _race(block: Block, rows: int, device: DeviceFacts, *settings: Any) -> Iterator[tuple[str, float]]:
    """The weights are not in L2 when a call starts, unless all of a model's would be."""
    torch.manual_seed(0)
    torch.compiler.reset()  # or after a few shapes it would stop compiling
    make = tensor_maker(block.dtype, device.torch_device)
    count = timing.input_set_count(block.weight_bytes, device) if device.kind == "cuda" else 1
    sets = [block.paths(make, rows, *settings) for _ in range(count)]
    if wrong := wrong_among(sets[0]):
        raise CommandError(f"wrong results from {', '.join(wrong)}")
    paths = {name: lambda index, name=name: sets[index][name]() for name in sets[0]}
    timings = timing.race(paths, count, timing.Work(0, block.weight_bytes), device, SCHEDULE)
    return ((name, each.p50) for name, each in timings.items())


@console.command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.chain", description=__doc__)
    parser.add_argument("--case", nargs="+", default=["*"], metavar="NAME", help="* matches any text")
    parser.add_argument("--attention", default="auto", choices=("auto", "native"), help="its back end")
    parser.add_argument("--every-config", action="store_true", help="also each tile and split of K")
    arguments = parser.parse_args(argv)
    device = parse_device("cpu" if missing_gpu() else "cuda")
    cases = SMALL_CASES if device.kind == "cpu" else CASES
    if unknown := [each for each in arguments.case if not fnmatch.filter(cases, each)]:
        parser.error(f"--case {unknown[0]} matches none of {', '.join(cases)}")
    for name, (block, rows) in cases.items():
        if any(fnmatch.fnmatch(name, each) for each in arguments.case):
            with torch.no_grad():
                times = dict(_race(block, rows, device, arguments.attention, arguments.every_config))
            table = [(way, f"{time:.2f}", f"{times[APART] / time:.3f}") for way, time in times.items()]
            headers = [f"{name} on {device.name}", "µs", "speed-up"]
            show(tabulate(table, headers, "github", disable_numparse=True), sys.stdout, end="\n\n")


if __name__ == "__main__":
    raise SystemExit(main())
