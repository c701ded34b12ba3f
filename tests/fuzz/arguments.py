"""Draws valid arguments for any op, knowing only its samples and its own check.

A draw starts from a sample and tries many small changes. Each is kept if the op still takes the call. Sizes
that must agree do so in the samples too, so changing all equal sizes at once usually succeeds.
"""

import functools
import inspect
import math
from dataclasses import dataclass, replace

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.accuracy import as_tuple
from tests.fuzz.attention import with_sequences
from tests.fuzz.fp8 import plain_op_of, with_quantized
from tests.fuzz.operands import Operand

PRIMES = (2, 3, 5, 7, 11, 13, 31, 47, 61, 107, 193, 251, 509, 769, 1021, 4099, 50257)
CHANGES = (15, 40, 80)  # a short walk keeps more of what a sample was chosen for


@dataclass(frozen=True)
class Limits:
    elements: int  # of each tensor
    flops: int


@functools.cache
def samples_of(op, dtype):
    """Each as a dict of all the public function's arguments, with Operands for tensors."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, scale=1.0):
        return torch.randn(shape, dtype=torch.float64, generator=generator) * scale

    found = []
    for sample in op.plain_samples(make) if op.format else op.samples(make):
        bound = inspect.signature(op.function).bind(*sample.args, **sample.kwargs)
        bound.apply_defaults()
        given = {
            name: each for name, each in bound.arguments.items() if name not in ("backend", "config", "out")
        }
        found.append(tree_map_only(torch.Tensor, lambda tensor: Operand.like(tensor, dtype), given))
    return found


def operands_in(arguments):
    return [each for each in tree_leaves(arguments) if isinstance(each, Operand)]


def bind_meta(op, arguments):
    return bind(op, **with_quantized(tree_map_only(Operand, Operand.meta, arguments)))


class Walk:
    def __init__(self, op, dtype, rng, limits, aligned):
        self.op, self.rng, self.limits, self.aligned = plain_op_of(op), rng, limits, aligned
        self.multiple = op.format.multiple if op.format else 1  # of each weight's K
        # With small sizes loops unroll and indices narrow, so the compiler makes quite different code.
        self.is_small = not aligned and rng.random() < 0.5
        self.samples = samples_of(op, dtype)
        self.arguments = rng.choice(self.samples)

    def run(self):
        """The arguments and the results' meta tensors, or None if the call has grown too costly."""
        changes = [self.resize] * 3 + [self.resize_some, self.rescale, self.borrow, self.refit, self.vary] * 2
        if "cu_seqlens_q" in self.arguments:
            changes.append(
                lambda: with_sequences(self.arguments, self.rng.choice([1, 2, 3, self.new_size()]))
            )
        # Faults hide in combinations of options, such as a stride with padding, so most options get a turn.
        steps = [functools.partial(self.vary, name) for name in self.arguments if self.rng.random() < 0.7]
        for step in steps + self.rng.choices(changes, k=self.rng.choice(CHANGES)):
            changed = step()
            if changed != self.arguments and self.is_valid(changed):
                self.arguments = changed
        if not self.is_valid(self.arguments):
            return None
        tensors, options = bind_meta(self.op, self.arguments)
        with FlopCounterMode(display=False) as counter:
            results = as_tuple(self.op.reference(*tensors, *options))
        is_affordable = results[0].numel() <= self.limits.elements
        return (
            (self.arguments, results)
            if is_affordable and counter.get_total_flops() <= self.limits.flops
            else None
        )

    def is_valid(self, arguments):
        operands = operands_in(arguments)
        if any(math.prod(max(1, size) for size in each.shape) > self.limits.elements for each in operands):
            return False
        if self.multiple > 1 and not all(
            arguments[name].shape and arguments[name].shape[-1] % self.multiple == 0
            for name in self.op.weight_names
        ):
            return False
        sizes = [size for each in operands for size in each.shape]
        if 0 in sizes and max(sizes) > 300:  # an empty operand's size says nothing of what lies between
            return False
        try:
            tensors, options = bind_meta(self.op, arguments)
            self.op.check(*tensors, *options)
        except (TypeError, ValueError):
            return False
        return True

    def new_size(self):
        rng = self.rng
        if rng.random() < 0.004:
            return 0
        if self.multiple > 1 and rng.random() < 0.5:
            return self.multiple * rng.choice([1, 2, 3, 5, 18, 90, rng.randint(1, 130)])
        if self.is_small and rng.random() < 0.85:
            return rng.choice([1, 2, 3, 3, 3, 4, 5, 5, 6, 7, 9])
        tile = 2 ** rng.randint(3, 9)
        if self.aligned and rng.random() < 0.85:
            return rng.choice([8 * rng.randint(1, 40), tile, tile + 8, tile * rng.randint(1, 130)])
        near_a_tile = tile * rng.choice([1, 1, 2, 3, 64]) + rng.choice([-1, 0, 1, 1])
        tiny = rng.randint(1, 9)
        return rng.choice(
            [tiny, tiny, rng.choice(PRIMES), near_a_tile, rng.randint(1, 70), rng.randint(1, 1500)]
        )

    def old_size(self):
        return self.rng.choice([size for each in operands_in(self.arguments) for size in each.shape] or [1])

    def with_sizes(self, change):
        return tree_map_only(
            Operand, lambda each: replace(each, shape=tuple(map(change, each.shape))), self.arguments
        )

    def resize(self):
        old, new = self.old_size(), self.new_size()
        return self.with_sizes(lambda size: new if size == old else size)

    def resize_some(self):
        """Parts sizes that are equal only by chance, and makes operands broadcast."""
        old, new = self.old_size(), self.rng.choice([1, self.new_size(), self.new_size()])
        return self.with_sizes(lambda size: new if size == old and self.rng.random() < 0.5 else size)

    def rescale(self):
        """Keeps multiples so: four gates of a cell, the channels of groups, the tiles of a map."""
        numbers = [each for each in tree_leaves(self.arguments) if type(each) is int]
        old, new = max(1, self.rng.choice([self.old_size(), *numbers])), self.new_size()
        scaled = self.with_sizes(lambda size: size if size % old else size // old * new)
        if self.rng.random() < 0.5:
            return scaled
        return {name: new if type(each) is int and each == old else each for name, each in scaled.items()}

    def borrow(self):
        """Takes an argument from another sample, which adds and drops optional ones."""
        name = self.rng.choice(list(self.arguments))
        return self.arguments | {name: self.rng.choice(self.samples)[name]}

    def refit(self):
        """As `borrow`, with a tensor's shape made from sizes that this call has, and at times in fp32."""
        name = self.rng.choice(list(self.arguments))
        operand = self.rng.choice(self.samples)[name]
        if not isinstance(operand, Operand):
            return self.arguments
        lead, last = self.rng.choice(operands_in(self.arguments)).shape[:-1], self.old_size()
        shape = (*lead, last)[self.rng.choice([0, 0, self.rng.randint(0, len(lead) + 1)]) :]
        if operand.dtype.is_floating_point and self.rng.random() < 0.2:
            operand = replace(operand, dtype=torch.float32)
        is_first = name == next(iter(self.arguments))
        return self.arguments if is_first else self.arguments | {name: replace(operand, shape=shape)}

    def vary(self, name=None):
        """Changes an option. A float only shrinks, which keeps a decay or a momentum in its range."""

        def varied(value):
            if type(value) is bool:
                return not value
            if type(value) is int:
                return self.rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 16])
            return value * self.rng.choice([0.3, 0.7, 1.0]) if type(value) is float else value

        name = name or self.rng.choice(list(self.arguments))
        return self.arguments | {name: tree_map(varied, self.arguments[name])}
