"""4-bit weights together with their exact values, which are worked out without the package's reference."""

from dataclasses import dataclass, replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.device import facts_of
from fused_vendor.core.formats.four_bit import pack
from fused_vendor.core.op import operators
from fused_vendor.runtime.dispatch import bind
from tests.support import HALF_DTYPES, Target, targets

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
on_triton = pytest.mark.parametrize("target", targets(["triton"], HALF_DTYPES))
REFERENCE = Target("torch", "cpu", torch.float16)
on_both_back_ends = pytest.mark.parametrize(
    "target", [pytest.param(REFERENCE, id=str(REFERENCE)), *targets(["triton"], HALF_DTYPES)]
)


@dataclass(frozen=True)
class Kind:
    format: str
    group: int | None  # None for one scale in each row
    zeros: bool = False
    order: bool = False

    def __str__(self):
        return f"{self.format}-{self.group or 'row'}{'-zeros' * self.zeros}{'-order' * self.order}"

    def weight(self, target, codes, scale, zeros=None):
        """A record, and its values in float64."""
        k = codes.shape[-1]

        def spread(part):
            return part.double().repeat_interleave(self.group or k, -1)[..., :k]

        if self.format == "mxfp4":
            numbers = torch.tensor([*E2M1, *[-each for each in E2M1]], dtype=torch.float64)
            values = numbers[codes.long()] * 2 ** (spread(scale) - 127)
        else:
            values = (codes.double() - (8 if zeros is None else spread(zeros))) * spread(scale)
        order = torch.rand(*codes.shape[:-2], k).argsort().int() if self.order else None
        if self.order:
            values = values.take_along_dim(order.argsort().unsqueeze(-2), -1)
        data, scale, zeros, order, values = [
            each if each is None else each.to(target.device)
            for each in (pack(codes), scale, zeros, order, values)
        ]
        return fv.Quantized(data, scale, target.dtype, format=self.format, zeros=zeros, order=order), values

    def random(self, target, *shape, exact=False):
        """The scales differ enough that a wrong one shows. If `exact`, they are 1/2, 1 or 2."""
        groups = (*shape[:-1], -(-shape[-1] // (self.group or shape[-1])))
        powers = torch.randint(-1, 2, groups) - (0 if exact else 2 + shape[-1].bit_length() // 2)
        if self.format == "mxfp4":
            scale = (powers + 127).byte()
        else:  # in float16, whatever x is, as checkpoints have them
            scale = (2.0**powers * (1 if exact else 1 + torch.rand(groups))).half()
        zeros = torch.randint(16, groups).byte() if self.zeros else None
        return self.weight(target, torch.randint(16, shape), scale, zeros)


INT4, MXFP4 = Kind("int4", 128), Kind("mxfp4", 32)
ACT_ORDER = Kind("int4", 64, zeros=True, order=True)
KINDS = (INT4, replace(INT4, group=32, zeros=True), ACT_ORDER, replace(INT4, group=None, zeros=True), MXFP4)


def of_kinds(*kinds):
    return pytest.mark.parametrize("kind", kinds or KINDS, ids=str)


def configs(target, name, *args, **kwargs):
    """Of the operator with that name. The reference has only None."""
    op = operators()[name]
    problem = op.describe(facts_of(args[0].device), *bind(op, *args, **kwargs))
    return op.implementation(target.backend).configs(problem) if target.backend != "torch" else [None]


def assert_as_accurate(result, function, *arguments):
    """At most 1.05 times the error of `function` on the values in x's dtype, which `arguments` start with."""
    exact, plain = [
        function(*[each.to(dtype) if each.is_floating_point() else each for each in arguments])
        for dtype in (torch.float64, arguments[0].dtype)
    ]
    assert result.dtype == plain.dtype and result.shape == plain.shape
    assert (result - exact).norm() <= 1.05 * (plain - exact).norm()
