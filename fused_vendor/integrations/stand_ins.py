"""What a check runs a library's code on: a small layer on the CPU, with made-up weights."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fused_vendor.core.torch_private import TorchDispatchMode
from fused_vendor.integrations.own_code import require_self_contained
from fused_vendor.integrations.verdicts import Facts, Left

# Powers of two by which rows are scaled: caps show in the large ones, and added constants in the small.
EXPONENTS = (-24, -12, -4, -2, -1, 0, 2, 6, 12, 20)
# Of a row's norm. It allows for float32, and is a tenth of what the two forms of GELU differ by.
TOLERANCE = 1e-5


class StandIn:
    """Its attributes are those in `given`, by path, and otherwise the real ones, with `sizes` made smaller.

    A tensor that is not given could hold anything later on, so code that reads one is refused. With nothing
    given, it is for looking at: its tensors are then on the meta device, in their real shapes.
    """

    def __init__(
        self,
        facts: Facts,
        given: dict[str, Any] | None = None,
        sizes: dict[int, int] | None = None,
        path: str = "",
    ) -> None:
        object.__setattr__(self, "state", (facts, given, sizes or {}, path))

    def __getattribute__(self, name: str) -> Any:
        facts, given, sizes, owner = object.__getattribute__(self, "state")
        if name == "__class__":  # for isinstance and super
            return facts[owner][1]
        if (path := f"{owner}.{name}") in (given or ()):
            return given[path]
        kind, *details = fact if type(fact := facts[path]) is tuple else (None,)
        if kind == "missing":
            raise AttributeError(f"it has no {path[1:]}")
        if kind == "method":
            require_self_contained(details[0])
            return MethodType(details[0], self)
        if kind == "hooked":
            raise Left(f"its {path[1:]} has hooks")
        if kind == "object":
            return StandIn(facts, given, sizes, path)
        if kind == "tensor" and given is None:
            return torch.empty(details[1], dtype=details[0], device="meta")
        is_size = any(word in name for word in ("dim", "size", "features"))
        return _value(fact, path, sizes if is_size else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__class__.__call__ is not nn.Module.__call__:
            _refuse(self)
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Left(f"it changes its {name} as it runs")

    def __eq__(self, other: object) -> bool:
        _refuse(self)

    def __bool__(self) -> bool:
        _refuse(self)


def _refuse(stand_in: StandIn) -> NoReturn:
    raise Left(f"its {object.__getattribute__(stand_in, 'state')[-1][1:]} cannot be followed")


def _value(fact: Any, path: str, sizes: dict[int, int]) -> Any:
    if isinstance(fact, FunctionType):
        if fact.__closure__:
            raise Left(f"its {path[1:]} is a function with variables of its own")
        require_self_contained(fact)
    if type(fact) is not tuple:
        return sizes.get(fact, fact) if type(fact) is int else fact
    if fact[0] not in ("tuple", "partial"):
        raise Left(f"it uses its {path[1:]}, for which the op has no place")
    parts = (*[_value(each, path, sizes) for each in fact[1:]],)
    return parts if fact[0] == "tuple" else functools.partial(parts[0], *parts[1], **dict(parts[2]))


def made_up(*shape: int, seed: int) -> Tensor:
    """Whole numbers up to 7, with a 7 in each row, so 4 significant bits hold them under any scheme."""
    values = torch.randint(-7, 8, shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.index_fill_(-1, torch.tensor(0), 7)


def made_up_stack(count: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Each matrix starts one value after the last, so that hundreds cost no more than one."""
    values = made_up(rows * columns + count, seed=rows).to(dtype)
    return values.as_strided((count, rows, columns), (1, columns, 1))


def made_up_scale(*shape: int, seed: int) -> Tensor:
    return (made_up(*shape, 2, seed=seed)[..., 1].float() + 16) / 2048


def is_same(result: Any, expected: Tensor) -> bool:
    if type(result) is not Tensor or result.shape != expected.shape:
        return False
    return bool(((result - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


def grouped_product(x: Tensor, weights: Iterable[Tensor], ends: Tensor) -> Tensor:
    """The rows up to each end, times a [K, N] weight of their own. Any further rows give zeros."""
    bounds = [0, *ends.tolist()]
    rows = torch.cat([x[bounds[i] : bounds[i + 1]] @ weight for i, weight in enumerate(weights)])
    return nn.functional.pad(rows, (0, 0, 0, len(x) - len(rows)))


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):  # type: ignore[no-untyped-def]
    if scale_result is not None:
        raise Left("it scales its result")
    product = (a.double() * scale_a) @ (b.double() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


class _ExactProducts(TorchDispatchMode):
    """Replaces the products that a CPU lacks, or has only in some dtypes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Left("it draws random numbers")
        if name == "_grouped_mm":
            return grouped_product(*args, **kwargs)
        if name == "_scaled_mm_v2":  # its scales come in lists, each followed by a recipe and a swizzle
            a, b, (scale_a,), _, _, (scale_b,), _, _, bias, out_dtype = args[:10]
            return _scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
        return (_scaled_mm if name == "_scaled_mm" else op)(*args, **kwargs)


@contextmanager
def exact_products() -> Iterator[None]:
    with torch.no_grad(), _ExactProducts():
        yield
