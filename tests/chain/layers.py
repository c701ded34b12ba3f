"""Calls of the products with a folded norm, and the checks that the emulator and a GPU share."""

from dataclasses import dataclass

import torch

import fused_vendor as fv
from fused_vendor.core.device import facts_of
from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.gated_linear import GATED_LINEAR
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.qkv import QKV_LINEAR, Arguments
from fused_vendor.runtime import dispatch
from fused_vendor.tools import accuracy

ERROR_FACTOR = 1.1  # of a rewrite, over eager's


@dataclass(frozen=True)
class Layer:
    kind: str  # "plain", "gated" or "qkv"
    scheme: str | None = None  # of FP8 weights
    dtype: torch.dtype = torch.bfloat16
    norm_dtype: torch.dtype | None = None
    k: int = 592
    n: int = 200
    device: str = "cpu"

    def __str__(self):
        words = [self.kind, self.scheme, self.dtype, self.norm_dtype]
        return "-".join(str(each).removeprefix("torch.") for each in words if each)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def integers(self, *shape):
        return torch.randint(-1, 2, shape).to(self.device, self.dtype)

    def rows_of_known_rms(self, rows):
        """A quarter of each row is twice its root mean square, which is a power of two."""
        chosen = torch.rand(rows, self.k).argsort() < self.k // 4
        signs = torch.randint(2, (rows, self.k)) * 2 - 1
        return (chosen * signs * 2.0 ** torch.randint(-5, 9, (rows, 1))).to(self.device, self.dtype)

    def _stored(self, weight):
        if self.scheme is None:
            return weight
        shape = {"row": (len(weight), 1), "block": (-(-len(weight) // 128), -(-self.k // 128))}[self.scheme]
        scale = 2.0 ** torch.randint(-1, 1, shape, device=self.device)
        return fv.Quantized(weight.to(torch.float8_e4m3fn), scale, self.dtype)

    def call(self, x, make, norm_weight, eps=0.0, offset=0.0):
        """The op, and its arguments. `make` gives the product's operands."""
        if self.kind == "qkv":
            weights = [self._stored(make(width, self.k)) for width in (self.n, 72, 72)]
            given = Arguments(x, *weights, make(self.n), None, make(72))
            if self.scheme:
                given = given._replace(**{f"{s}_weight": w.data for s, w in zip("qkv", weights, strict=True)})
                given = given._replace(**{f"{s}_scale": w.scale for s, w in zip("qkv", weights, strict=True)})
            product, arguments = QKV_LINEAR, (*QKV_LINEAR.tensors(given), 0, 0.0, False, None)
        else:
            weights = [self._stored(make(self.n, self.k)) for _ in range(1 + (self.kind == "gated"))]
            product, others = (
                (GATED_LINEAR, {"activation": "relu", "up_bias": make(self.n)})
                if self.kind == "gated"
                else (LINEAR, {"residual": make(*x.shape[:-1], self.n)})
            )
            tensors, options = dispatch.bind(product, x, *weights, make(self.n), **others)
            product, arguments = product.in_format["fp8"] if self.scheme else product, (*tensors, *options)
        if norm_weight is not None:
            norm_weight = norm_weight.to(self.norm_dtype or self.dtype)
        op = after_norm(product)
        return op, op.joined(arguments, norm_weight, eps, offset)


def problem_of(op, arguments, device=None):
    count = len(op.tensor_names)
    return op.describe(device or facts_of(arguments[0].device), arguments[:count], arguments[count:])


def in_float64(op, arguments):
    """With FP8 weights too, x is never quantised."""
    return accuracy.as_tuple(accuracy.in_fp64(op.reference, arguments))


def run(op, arguments, config):
    return accuracy.as_tuple(op.call(*arguments, backend="native", config=config))


def assert_exact(layer, rows, config, *, offset=0.0, has_weight=True):
    weight = layer.integers(layer.k) if has_weight else None
    op, arguments = layer.call(layer.rows_of_known_rms(rows), layer.integers, weight, offset=offset)
    for result, exact in zip(run(op, arguments, config), in_float64(op, arguments), strict=True):
        # On a GPU the reference's mean multiplies by 1 / K, which is not exact.
        assert torch.equal(result, ((exact * 64).round() / 64).to(layer.dtype)), config


def assert_as_close_as_eager(op, arguments, config):
    """Eager has a norm, and a product on weights in 16 bits."""
    found, exact = [
        torch.cat(each, -1).double() for each in (run(op, arguments, config), in_float64(op, arguments))
    ]
    eager = torch.cat(accuracy.as_tuple(op.reference(*arguments)), -1).double()
    assert exact.isfinite().all()
    assert (found - exact).norm() <= ERROR_FACTOR * (eager - exact).norm()


def assert_takes_any_magnitude(layer, config):
    """In float16, x times the norm's weight overflows in the first rows, and is subnormal in the last."""
    x = layer.random(4, layer.k) * torch.tensor([[0], [1e4], [1], [3e-5]], device=layer.device)
    x[0] = 300
    for size in (250, 0.01):
        weight, make = layer.random(layer.k).sign() * size, lambda *shape: layer.random(*shape) / 64
        op, arguments = layer.call(x.to(layer.dtype), make, weight, eps=1e-12)
        (found,), (exact,) = run(op, arguments, config), in_float64(op, arguments)
        errors = (found - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert (errors < torch.finfo(layer.dtype).eps).all(), errors


def assert_keeps_bad_values_to_their_rows(layer, config):
    x = layer.random(4, layer.k)
    op, arguments = layer.call(x, layer.random, layer.random(layer.k), eps=1e-6)
    x[3] = 0
    (clean,) = run(op, arguments, config)
    x[0, 5], x[1, -1] = torch.nan, torch.inf
    (result,) = run(op, arguments, config)
    assert result[:2].isnan().all() and torch.equal(result[2:], clean[2:]) and clean.isfinite().all()
