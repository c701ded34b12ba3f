"""What an op and an implementation of it are, and the list of all ops.

An Op says what is computed, and describes each call as a Problem. An Implementation is one back end's way to
run that op: it declines the problem, or prepares a Launch. docs/extending.md adds one of each.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats import Format
from fused_vendor.core.reasons import Decline

Tensors = tuple[Any, ...]  # each a tensor or None
Options = tuple[Any, ...]
Rewrite = Callable[[torch.Tensor], torch.Tensor]  # copies a tensor into a form that kernels take
Sizes = tuple[Any, ...]  # what differs between the calls of one family: see families.py
Variant = Callable[[Sizes], Hashable]  # calls of one family share a launch if this gives them equal values
Resize = Callable[[Sizes, Tensors], Callable[..., Any]]


class Problem(Protocol):
    """Everything about a call that the choice of a kernel can depend on. It holds no tensor."""

    @property
    def device(self) -> DeviceFacts: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def bucket(self) -> str:
        """Names the group of similar problems that share one entry of the tuning file."""
        ...


P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Launch:
    """A kernel bound to one problem. `run` takes the op's tensors, then optionally the output."""

    run: Callable[..., Any]
    kernel: str
    launches: int | None = 1  # None when torch decides
    note: str | None = None
    resized: Resize | None = None  # gives `run` for another call of the same family and variant

    def at_any_size(self) -> "Launch":
        """For a `run` that reads the sizes from its tensors."""
        return replace(self, resized=lambda sizes, tensors: self.run)

    def after(self, rewrites: dict[int, Rewrite], note: str) -> "Launch":
        """This launch, after copying some of its tensors. Each copy counts as a launch."""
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
    needs_hopper: ClassVar[bool] = False  # though its back end serves other GPUs too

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

    def variant_of(self, problem: P, config: str | None) -> Variant | None:
        """A function of a call's sizes, whose value changes wherever this back end would act differently.

        Sizes with equal values share one plan, and None means that all may. `config` is None if the back end
        was passed over, so that only its declining matters.
        """
        return None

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
    """What every op must say. traits.py has what only some need.

    The op's public function sorts its caller's arguments into tensors and options, which all the rest takes.
    """

    name: str
    function: Callable[..., Any]
    tensor_names: tuple[str, ...]
    option_schema: tuple[str, ...] = ()  # as torch.library writes them, such as "float eps"
    # How many of the last tensors, and of the last options, come last in the operator, and default to None.
    # Exported programs call an operator by position, so that is the only way in which it can grow.
    trailing: tuple[int, int] = (0, 0)
    autocast_names: tuple[str, ...] = ()  # the tensors that autocast casts to its dtype
    autocast_widened: tuple[str, ...] = ()  # those that it makes float32, if they have the other 16-bit dtype
    overwrites: tuple[str, ...] = ()  # the tensors that it changes. Such an op has no gradients.
    outputs: int = 1
    implementations: Sequence[Implementation[P]]
    format: Format | None = None  # of its weights, if they are quantised
    in_format: Mapping[str, "Op[P]"] = {}  # by a format's name, what this op becomes on such weights

    # These take the tensors, then the options. Only a plain Callable lets each op name its own parameters.
    check: Callable[..., None]  # raises on bad arguments
    reference: Callable[..., Any]  # the op in plain torch
    result_shape: Callable[..., Sequence[int]]  # of the first result

    @abstractmethod
    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> P:
        """The problem for checked arguments. If the caller gave an output, it is the last of the tensors."""

    @abstractmethod
    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """Small calls that between them use every argument."""

    def forms(self) -> list["Op[P]"]:
        """All the operators behind its public function."""
        return [self, *self.in_format.values()]

    def implementation(self, backend: str) -> Implementation[P] | None:
        return next((each for each in self.implementations if each.backend == backend), None)


# One for each public function.
OPS: dict[str, Op[Any]] = {}


def operators() -> dict[str, Op[Any]]:
    """By name, each of OPS, and then their other forms."""
    return OPS | {each.name: each for op in OPS.values() for each in op.forms()}
