"""What an op and an implementation of it are, and the list of all ops."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.reasons import Decline

Tensors = tuple[Any, ...]  # each a tensor or None
Options = tuple[Any, ...]
Arranged = tuple[Tensors, Options]
Rewrite = Callable[[torch.Tensor], torch.Tensor]


class Problem(Protocol):
    """Everything about a call that the choice of a kernel can depend on. It holds no tensor."""

    @property
    def device(self) -> DeviceFacts: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def bucket(self) -> str:
        """Names the group of problems that share a tuned configuration."""
        ...


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Launch:
    """A kernel bound to one problem. `run` takes the op's tensors, then optionally the output."""

    run: Callable[..., Any]
    kernel: str
    launches: int | None = 1  # None when torch decides
    note: str | None = None

    def after(self, rewrites: dict[int, Rewrite], note: str) -> Launch:
        """The same on rewritten tensors. Each rewrite counts as a launch."""
        inner = self.run
        return Launch(
            lambda *tensors: inner(*rewritten(tensors, rewrites)),
            self.kernel,
            (self.launches or 0) + len(rewrites),
            "; ".join(filter(None, [self.note, note])),
        )


def rewritten(tensors: Tensors, rewrites: dict[int, Rewrite]) -> Tensors:
    return tuple([rewrites[i](tensor) if i in rewrites else tensor for i, tensor in enumerate(tensors)])


class Implementation(ABC, Generic[P]):
    """One back end's way to run an op. Only `prepare` compiles or touches the device."""

    backend: ClassVar[str]
    # Each kernel that it may launch: its file, relative to the package, and its name.
    entries: tuple[tuple[str, str], ...]

    @abstractmethod
    def decline(self, problem: P) -> Decline | None: ...

    @abstractmethod
    def configs(self, problem: P) -> Sequence[str]:
        """The configurations that can run `problem`."""

    def accepts(self, problem: P, config: str) -> bool:
        return config in self.configs(problem)

    def default_config(self, problem: P) -> str:
        return self.configs(problem)[0]

    def candidates(self, problem: P) -> Sequence[str]:
        """The configurations that are worth timing."""
        return self.configs(problem)

    def builds(self, problem: P, config: str) -> Sequence[Any]:
        """The `BuildSpec` of each C++ library that `prepare` would load."""
        return ()

    @abstractmethod
    def prepare(self, problem: P, config: str) -> Launch: ...


@dataclass(frozen=True)
class Sample:
    """Arguments for an op's public function."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


# make(*shape, scale=1.0) gives normal random values in the dtype and on the device under test.
MakeTensor = Callable[..., torch.Tensor]


class Op(ABC, Generic[P]):
    """Methods that take `*arguments` take the tensors, then the options, in the order of their names."""

    name: str
    tensor_names: tuple[str, ...]
    option_schema: tuple[str, ...] = ()  # as torch.library writes them, such as "float eps"
    outputs: int = 1
    constant_outputs: tuple[int, ...] = ()  # those that pass on no gradient
    # Under autocast, these tensors are cast to its dtype.
    autocast_names: tuple[str, ...] = ()
    implementations: Sequence[Implementation[P]]
    function: Callable[..., Any]

    # Ops narrow `*arguments` to named parameters, which only a plain Callable allows.
    arrange: Callable[..., Arranged]  # from `function`'s arguments, less `out`, `backend` and `config`
    check: Callable[..., None]
    reference: Callable[..., Any]

    @property
    def option_names(self) -> list[str]:
        return [entry.split()[-1] for entry in self.option_schema]

    @property
    def in_torch(self) -> Callable[..., Any]:
        """The torch back end, which may use a fused operator of torch's where the reference spells it out."""
        return getattr(self, "fused_in_torch", self.reference)

    def torch_runner(self, tensors: Tensors, options: Options) -> Callable[..., Any]:
        """The torch back end as a function of tensors with the shapes, strides and alignment of these."""
        in_torch = self.in_torch
        return lambda *tensors: in_torch(*tensors, *options)

    def fake_results(self, *arguments: Any) -> Any:
        """Tensors with the results' shapes, strides and dtypes, for tracers."""
        return self.reference(*arguments)

    def value_check(self, options: Options) -> Callable[..., None] | None:
        """A function of the tensors, to run before every launch. It may synchronise."""
        return None

    @abstractmethod
    def describe(
        self, device: DeviceFacts, tensors: Tensors, options: Options, out: torch.Tensor | None
    ) -> P:
        """The problem for checked arguments that have been through `rewrites`."""

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        """By position, a copy to make of each tensor whose layout no problem can describe."""
        return {}

    def result_shape(self, tensors: Tensors) -> tuple[int, ...]:
        return tuple(tensors[0].shape)

    def is_empty(self, tensors: Tensors, options: Options) -> bool:
        return 0 in self.result_shape(tensors)

    def rank(self, problem: P) -> Sequence[str]:
        """The back ends that are faster than torch, fastest first."""
        return [implementation.backend for implementation in self.implementations]

    @abstractmethod
    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """Small calls that between them use every argument."""

    def flops(self, tensors: Tensors) -> int:
        """Of the matrix products alone."""
        return 0

    def bind(self, *args: Any, **kwargs: Any) -> Arranged:
        """The tensors and options of a call to the public function."""
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        skipped = ("out", "backend", "config")
        return self.arrange(*[value for name, value in bound.arguments.items() if name not in skipped])

    def implementation(self, backend: str) -> Implementation[P] | None:
        return next((each for each in self.implementations if each.backend == backend), None)


class ChainedOp(Op[P]):
    """An op that runs other ops in turn. Each of those stages is planned by itself."""

    @abstractmethod
    def stages(self, problem: P) -> Sequence[tuple[Op[Any], Any]]:
        """Each stage's op and problem."""

    @abstractmethod
    def chain(self, runs: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """Joins what runs each stage."""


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


OPS: dict[str, Op[Any]] = {}
