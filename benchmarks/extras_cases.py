"""The cases of suite `extras`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fused_vendor import extras
from fused_vendor.core.layouts import channels_last_order, in_order
from fused_vendor.core.op import OPS, MakeTensor, Sample
from fused_vendor.runtime.dispatch import bind

from .cases import BARE_MATMUL, COPY, Case, Inputs

Shape = tuple[int, ...]
MAP = (8, 128, 256, 256)
UNCHECKED = {"validate": False}


def _text(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _laid_out(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return in_order(tensor, channels_last_order(tensor.dim())) if channels_last else tensor


def _detail(*parts: Any, channels_last: bool = False) -> str:
    return ", ".join(filter(None, [*parts, "channels-last" * channels_last]))


def product_case(name: str, op: str, a: Shape, b: Shape, flops: int, equation: str = "") -> Case:
    def make_inputs(make: MakeTensor) -> Inputs:
        arguments = (*filter(None, [equation]), make(*a), make(*b, scale=a[-1] ** -0.5))
        return Sample(name, arguments), functools.partial(getattr(torch, op), *arguments)

    return Case(name, OPS[op], f"{_text(a)} by {_text(b)}", equation, BARE_MATMUL, make_inputs, flops=flops)


def conv_case(
    name: str, shape: Shape, filters: int, window: Shape, activation: str | None, channels_last: bool = False
) -> Case:
    """`window` is the taps, the stride and the padding of every dimension."""
    (taps, stride, padding), dims = window, len(shape) - 2
    op, k = f"conv{dims}d", shape[1] * taps**dims

    def make_inputs(make: MakeTensor) -> Inputs:
        x = _laid_out(make(*shape), channels_last)
        weight = _laid_out(make(filters, shape[1], *[taps] * dims, scale=k**-0.5), channels_last)
        sample = Sample(name, (x, weight, make(filters), stride, padding), {"activation": activation})
        return sample, functools.partial(getattr(F, op), x, weight, None, stride, padding)

    positions = shape[0] * math.prod((size + 2 * padding - taps) // stride + 1 for size in shape[2:])
    kernel = f"{filters} filters of {_text((taps,) * dims)}"
    detail = _detail(
        kernel, f"stride {stride}" * (stride > 1), "bias", activation, channels_last=channels_last
    )
    return Case(
        name, OPS[op], _text(shape), detail, "bare convolution", make_inputs, 2 * positions * filters * k
    )


def cell_case(op: str, batch: int, width: int) -> Case:
    rows = width * (4 if op == "lstm_cell" else 1)

    def make_inputs(make: MakeTensor) -> Inputs:
        x, h, c = make(3, batch, width)
        w_ih, w_hh = make(2, rows, width, scale=width**-0.5)
        sample = Sample(op, (x, h if rows == width else (h, c), w_ih, w_hh, make(rows), make(rows)))
        return sample, lambda: (F.linear(x, w_ih), F.linear(h, w_hh))

    return Case(f"{op}-{batch}", OPS[op], f"{batch}×{width}", "", BARE_MATMUL, make_inputs)


def moving_case(
    name: str, op: str, shape: Shape, detail: str, passes: float, sample: Callable[[MakeTensor], Sample]
) -> Case:
    """The op reads and writes `passes` times as many elements as `shape` has, and so does its yardstick."""
    elements = int(passes * math.prod(shape))

    def make_inputs(make: MakeTensor) -> Inputs:
        return sample(make), make(elements // 2).clone

    return Case(name, OPS[op], _text(shape), detail, COPY, make_inputs, elements=elements)


def batch_norm_case(training: bool, channels_last: bool) -> Case:
    shape, statistics = (64, 256, 56, 56), "batch" if training else "running"

    def sample(make: MakeTensor) -> Sample:
        mean, var, weight, bias = make(4, shape[1])
        arguments = (_laid_out(make(*shape), channels_last), mean, var.abs() + 0.5, weight, bias, training)
        return Sample("", arguments, {"activation": "relu"})

    name = f"batch_norm-{statistics}" + "-last" * channels_last
    detail = _detail(f"{statistics} statistics", "relu", channels_last=channels_last)
    return moving_case(name, "batch_norm", shape, detail, 2 + training, sample)


def pool_case(op: str, taps: int, channels_last: bool) -> Case:
    shape = (128, 64, 112, 112)

    def sample(make: MakeTensor) -> Sample:
        return Sample("", (_laid_out(make(*shape), channels_last), taps, 2, (taps - 1) // 2))

    detail = _detail(f"{taps}×{taps}, stride 2", channels_last=channels_last)
    return moving_case(op + "-last" * channels_last, op, shape, detail, 1.25, sample)


def tile_case(op: str, size: int) -> Case:
    """Half of the cells are listed, at random."""
    batch, channels, height, width = MAP
    count = height * width // size**2 // 2

    def sample(make: MakeTensor) -> Sample:
        x, ids = make(*MAP), make(batch, 2 * count).argsort()[:, :count].contiguous()
        if op == "tile_unpack":
            return Sample("", (x, make(batch, count, channels, size, size), ids), UNCHECKED)
        if op in ("tile_pack", "pack_op_unpack"):
            return Sample("", (x, ids, size, *(1.5, -0.25, 0.5, 0.75) * (op != "tile_pack")), UNCHECKED)
        maps = (x, make(*MAP), *make(2, batch, 1, height, width))
        return Sample("", maps) if op == "fusion_gate" else Sample("", (*maps, ids, size), UNCHECKED)

    passes = {"tile_pack": 1, "fusion_gate": 3, "gather_gate_scatter": 2.5}.get(op, 2)
    if op == "fusion_gate":
        return moving_case(op, op, MAP, "", passes, sample)
    return moving_case(f"{op}-{size}", op, MAP, f"half of the {size}×{size} tiles", passes, sample)


def scan_case(name: str, shape: Shape, direction: str, reads: int) -> Case:
    def sample(make: MakeTensor) -> Sample:
        decay, *others = make(4, shape[2])
        return Sample("", (make(*shape), (decay + 2).sigmoid(), *others), {"direction": direction})

    return moving_case(name, "ssm_scan", shape, direction, reads + 1, sample)


def small_case(name: str) -> Case:
    def make_inputs(make: MakeTensor) -> Inputs:
        sample = next(OPS[name].samples(make))
        return sample, bind(OPS[name], *sample.args, **sample.kwargs)[0][0].clone

    return Case(f"small-{name}", OPS[name], "small", "", COPY, make_inputs)


CASES = [
    product_case("matmul-decode", "matmul", (16, 4096), (4096, 4096), 2 * 16 * 4096**2),
    product_case("bmm", "bmm", (32, 1024, 1024), (32, 1024, 1024), 64 * 1024**3),
    product_case(
        "einsum-scores",
        "einsum",
        (32, 512, 12, 64),
        (32, 512, 12, 64),
        2 * 384 * 512**2 * 64,
        "bqhd,bkhd->bhqk",
    ),
    conv_case("whisper-stem-1", (8, 128, 3000), 1280, (3, 1, 1), "gelu"),
    conv_case("whisper-stem-2", (8, 1280, 3000), 1280, (3, 2, 1), "gelu"),
    conv_case("vit-patches", (64, 3, 224, 224), 768, (16, 16, 0), None),
    conv_case("resnet-3x3", (64, 128, 28, 28), 128, (3, 1, 1), "relu", channels_last=True),
    conv_case("resnet-3x3-deep", (64, 512, 7, 7), 512, (3, 1, 1), "relu", channels_last=True),
    conv_case("unet-3x3", (2, 1280, 16, 16), 1280, (3, 1, 1), "silu", channels_last=True),
    conv_case("video-3x3x3", (4, 128, 8, 28, 28), 128, (3, 1, 1), "silu"),
    *[batch_norm_case(training, last) for training in (False, True) for last in (False, True)],
    *[
        pool_case(op, taps, last)
        for op, taps in (("max_pool2d", 3), ("avg_pool2d", 2))
        for last in (False, True)
    ],
    cell_case("rnn_cell", 64, 2048),
    cell_case("lstm_cell", 64, 1024),
    cell_case("lstm_cell", 2048, 1024),
    tile_case("tile_pack", 16),
    tile_case("tile_pack", 32),
    *[tile_case(op, 32) for op in ("tile_unpack", "pack_op_unpack", "fusion_gate", "gather_gate_scatter")],
    scan_case("ssm_scan", (32, 2048, 1024), "forward", reads=1),
    scan_case("ssm_scan-long", (2, 65536, 512), "backward", reads=2),
    scan_case("ssm_scan-both", (32, 2048, 1024), "both", reads=2),
]
SMALL_CASES = [small_case(name) for name in extras.__all__]
