"""What only some ops need. Such an op inherits from a class here, and the runtime asks whether it does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fused_vendor.core.layouts import Output
from fused_vendor.core.op import Launch, Op, Options, P, Rewrite, Tensors


class CopiesOperands(ABC):
    @abstractmethod
    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        """By position, a copy to make of each tensor whose layout no problem can describe."""


class ChecksValues(ABC):
    @abstractmethod
    def value_check(self, options: Options) -> Callable[..., None] | None:
        """A function of the tensors, to run before every launch. It may synchronise."""


class DeclaresResults:
    """Tracers learn the results' shapes from `results`, and need not trace the reference."""

    results: Callable[..., Sequence[Output]]  # from the tensors, then the options
    constant_outputs: tuple[int, ...] = ()  # those that pass on no gradient

    def result_shape(self, *arguments: Any) -> Sequence[int]:
        return self.results(*arguments)[0].shape


class FusedInTorch:
    """torch has an operator of its own for this op, which is faster than the reference."""

    in_torch: Callable[..., Any]  # called like the reference

    def shortcut(self, tensors: Tensors, options: Options) -> Callable[..., Any] | None:
        """A cheaper `in_torch`, which takes only tensors, with the shapes, strides and alignment of these."""
        return None


def in_torch(op: Op[Any]) -> Callable[..., Any]:
    """The op's torch back end."""
    return op.in_torch if isinstance(op, FusedInTorch) else op.reference


class ChainedOp(Op[P]):
    """An op that runs other ops in turn. Each of those stages is planned by itself."""

    @abstractmethod
    def stages(self, problem: P) -> Sequence[tuple[Op[Any], Any]]:
        """Each stage's op and problem."""

    @abstractmethod
    def chain(self, runs: Sequence[Callable[..., Any]], problem: P) -> Callable[..., Any]:
        """Joins what runs each stage, for `problem` or any other call of its family."""

    def as_one(self, problem: P, choices: Sequence[tuple[str, str | None]]) -> Launch | None:
        """A faster launch with the same bits, if those back ends and configurations have one."""
        return None

    def builds_as_one(self, problem: P) -> Sequence[Any]:
        """The libraries that `as_one` may need, at any row count."""
        return ()


@dataclass(frozen=True)
class Backward:
    """What autograd knows when it asks for the gradients of one call."""

    tensors: Tensors
    options: Options
    backend: str
    kept: Any  # the op's output number `kept_output`, or None
    grads: Tensors  # of each output
    needed: Sequence[bool]  # for each tensor, whether its gradient is wanted


class OpWithBackwardKernel(Op[P]):
    """Any other op gets its gradients by differentiating plain torch."""

    kept_output: int | None = None  # the one that `gradients` needs

    @abstractmethod
    def gradients(self, call: Backward) -> Sequence[torch.Tensor | None] | None:
        """One for each tensor, which autograd sums and casts to fit. None if the kernel cannot run."""


def stages_of(op: Op[Any], problem: Any) -> Sequence[tuple[Op[Any], Any]]:
    """An op that is no chain is its own only stage."""
    return op.stages(problem) if isinstance(op, ChainedOp) else [(op, problem)]
