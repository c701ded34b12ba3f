"""What a format must say about itself, and what follows from that for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.schemes import SCHEMES, SPAN, along_k, scale_shape, spans, spread


class Format(ABC):
    """Its *parts* are data, a scale, and perhaps zero points and an order: `(codes - zeros) * scale`.

    The data holds the codes. It has their shape, [..., N, K], but for packing, which shortens each row. With
    an order, [..., K], the j-th column of the codes is column `order[j]` of the values.
    """

    name: str  # `quantize` takes it, and its operators start with it: NAME_linear
    bits: int  # of one code
    storage: torch.dtype  # of the data
    schemes: tuple[str, ...] = SCHEMES
    group_sizes: tuple[int, ...] = (SPAN,)  # the first is the default
    scale_dtypes: tuple[torch.dtype, ...] = checks.DTYPES
    zero_dtypes: tuple[torch.dtype, ...] = ()  # none if it never has zero points
    takes_order = False  # only a format with zero points may
    quantizes_x = False  # whether a product rounds x to this format too
    multiple = 1  # K must be a multiple of this, and of `packing`
    # The version of its packing, which a saved record names. Its operators never take another.
    layout: int | None = None

    # The parts, from a tensor, a scheme, a group size and any options of the format's own.
    quantize: Callable[..., tuple[Tensor, ...]]

    @abstractmethod
    def codes(self, data: Tensor) -> Tensor:
        """Unpacked, in any dtype."""

    def factors(self, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """The numbers that the scales stand for."""
        return scale.to(dtype)

    def zero_codes(self, zeros: Tensor | None) -> Any:
        """What is taken from the codes: a tensor, an int or None."""
        return zeros

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of the parts that go with the data, as a `Quantized` names them."""
        return ("scale", *["zeros"] * bool(self.zero_dtypes), *["order"] * self.takes_order)

    @property
    def packing(self) -> int:
        """The codes in one element of the data."""
        return 8 * self.storage.itemsize // self.bits

    def part_names(self, *weights: str) -> tuple[str, ...]:
        """Of the tensors that go with the data of these weights, in the order of an operator's arguments."""
        return tuple([f"{weight}_{kind}" for weight in weights for kind in self.kinds])

    def check_columns(self, name: str, k: int) -> None:
        if k % (multiple := max(self.multiple, self.packing)):
            raise ValueError(f"{name} must have a multiple of {multiple} columns for {self.name}, got {k}")

    def check_layout(self, layout: Any) -> None:
        if layout != self.layout:
            raise ValueError(
                f"this {self.name} weight was saved in layout {layout}, but this fused_vendor reads only "
                f"layout {self.layout}. Use the release that saved it, or pack it again from its checkpoint"
            )

    def shape_of(self, data: Tensor) -> torch.Size:
        if self.packing == 1:
            return data.shape
        return torch.Size([*data.shape[:-1], data.shape[-1] * self.packing])

    def group_size(self, k: int, scale: Tensor) -> int:
        """The default, unless the scale changes along K by another."""
        for size in self.group_sizes[1:] if along_k(scale) == "group" else ():
            if spans(k, size) == scale.shape[-1]:
                return size
        return self.group_sizes[0]

    def _scale_shapes(self, shape: Sequence[int], scheme: str) -> list[tuple[int, ...]]:
        if scheme in ("group", "block"):
            return [scale_shape(shape, scheme, size) for size in self.group_sizes]
        usual = scale_shape(shape, scheme)
        if scheme == "row" or len(shape) == 1:
            return [usual]
        return [usual, (*usual, 1, 1), ()] if usual else [usual, (1, 1)]

    def _scales_in_words(self, shape: Sequence[int]) -> str:
        *others, last = [
            f"{' or '.join([str(list(each)) for each in self._scale_shapes(shape, scheme)])} ({scheme})"
            for scheme in self.schemes
        ]
        return f"shape {', '.join(others)}{' or ' * bool(others)}{last} for data of shape {list(shape)}"

    def scheme_of(self, data: Tensor, scale: Tensor, name: str = "scale") -> str:
        """The first that gives this data a scale of that shape."""
        shape = self.shape_of(data)
        for scheme in self.schemes:
            for each in self._scale_shapes(shape, scheme):
                if len(each) == scale.dim() and each == (*scale.shape,):
                    return scheme
        raise ValueError(f"{name} must have {self._scales_in_words(shape)}, got {list(scale.shape)}")

    def check(self, owner: str | None, data: Any, scale: Any, zeros: Any = None, order: Any = None) -> None:
        """`owner` is the name of the weight, if the parts are an operator's arguments."""
        name, prefix = (owner, f"{owner}_") if owner else ("data", "")
        checks.check_tensor(name, data, (self.storage,))
        if data.dim() == 0:
            raise ValueError(f"{name} must have at least one dimension, got a scalar")
        self.check_columns(f"the codes in {name}", self.shape_of(data)[-1])
        try:
            checks.check_tensor(f"{prefix}scale", scale, self.scale_dtypes)
            if scale.device != data.device:
                raise ValueError(f"{prefix}scale must be on {data.device}, as {name} is, got {scale.device}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{error}. It takes {self._scales_in_words(self.shape_of(data))}") from None
        self.scheme_of(data, scale, f"{prefix}scale")
        if zeros is not None:
            if not self.zero_dtypes:
                raise ValueError(f"{prefix}zeros must be None, since {self.name} has no zero points")
            checks.check_tensor(f"{prefix}zeros", zeros, self.zero_dtypes)
            checks.check_device(f"{prefix}zeros", zeros, data)
            checks.check_shape(f"{prefix}zeros", zeros, scale.shape)
        if order is not None:
            if not self.takes_order:
                raise ValueError(f"{prefix}order must be None, since {self.name} keeps its columns in order")
            checks.check_tensor(f"{prefix}order", order, (torch.int32,))
            checks.check_device(f"{prefix}order", order, data)
            checks.check_shape(f"{prefix}order", order, (*data.shape[:-2], self.shape_of(data)[-1]))

    def dequantize(
        self, dtype: torch.dtype, data: Tensor, scale: Tensor, zeros: Any = None, order: Any = None
    ) -> Tensor:
        """The data gets no gradient, since it could not hold one."""
        values = self.codes(data.detach()).to(dtype)
        span = self.group_size(values.shape[-1], scale)
        if (zeros := self.zero_codes(zeros)) is not None:
            values = values - (zeros if type(zeros) is int else spread(zeros.to(dtype), values.shape, span))
        values = values * spread(self.factors(scale, dtype), values.shape, span)
        if order is None:
            return values
        columns = order.long().unsqueeze(-2) if values.dim() > 1 else order.long()
        return torch.zeros_like(values).scatter_add(-1, columns.expand(values.shape), values)

    def product(self, x: Tensor, x_scale: Tensor | None, *weight: Any) -> Tensor:
        """The reference for x @ weight.T, from the weight's parts, in float32.

        A float64 x, as the accuracy checks give it, is not quantised, and gives float64.
        """
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        if x_scale is not None:
            x = self.dequantize(dtype, x, x_scale)
        elif self.quantizes_x and dtype != torch.float64:
            parts = self.quantize(x.detach(), along_k(weight[1]), self.group_sizes[0])
            x = self.dequantize(dtype, *parts) + (x.float() - x.detach())  # the gradient skips the rounding
        return F.linear(x.to(dtype), self.dequantize(dtype, *weight))
