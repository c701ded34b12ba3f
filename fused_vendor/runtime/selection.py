"""Chooses a back end and a configuration for a problem. Nothing here compiles or launches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fused_vendor.backends import AUTOMATIC_BACKENDS, KERNEL_BACKENDS
from fused_vendor.core.op import Implementation, Op
from fused_vendor.core.reasons import BackendError, Decline
from fused_vendor.policy.backends import preferred
from fused_vendor.runtime.tuning import store

CONFIGS_SHOWN = 12


@dataclass(frozen=True)
class Choice:
    implementation: Implementation[Any]
    config: str
    source: str  # "pinned", "tuned" or "heuristic"


def _usable(op: Op[Any], problem: Any, backend: str, *, named: bool) -> Implementation[Any] | Decline:
    if (implementation := op.implementation(backend)) is None:
        return Decline("not_implemented", f"it has no kernel for {op.name}")
    return KERNEL_BACKENDS[backend].obstacle(problem.device, named=named) or implementation


def _refusal(op: Op[Any], backend: str, why: Decline) -> BackendError:
    return BackendError(why.reason, f"backend {backend!r} cannot run this {op.name}: {why.message}")


def require_usable(op: Op[Any], problem: Any, backend: str) -> Implementation[Any]:
    """Raises unless the back end has this op, on this device."""
    if isinstance(found := _usable(op, problem, backend, named=True), Decline):
        raise _refusal(op, backend, found)
    return found


def _configured(op: Op[Any], problem: Any, implementation: Implementation[Any]) -> Choice:
    tuned = store.lookup(op, problem).get(implementation.backend)
    if tuned is not None and implementation.accepts(problem, tuned):
        return Choice(implementation, tuned, "tuned")
    return Choice(implementation, implementation.default_config(problem), "heuristic")


def choose_named(op: Op[Any], problem: Any, backend: str, config: str | None) -> Choice:
    implementation = require_usable(op, problem, backend)
    if decline := implementation.decline(problem):
        raise _refusal(op, backend, decline)
    if config is None:
        return _configured(op, problem, implementation)
    if not implementation.accepts(problem, config):
        valid = list(implementation.configs(problem))
        shown = ", ".join(valid[:CONFIGS_SHOWN]) + (", ..." if len(valid) > CONFIGS_SHOWN else "")
        raise ValueError(
            f"config must be one that {backend} has for this {op.name} ({shown}), got {config!r}"
        )
    return Choice(implementation, config, "pinned")


def choose_auto(op: Op[Any], problem: Any) -> Iterator[tuple[str, Choice | Decline]]:
    """Each back end in order of preference, with its choice or why it has none."""
    for backend in dict.fromkeys([*store.lookup(op, problem), *preferred(op, problem)]):
        if backend not in AUTOMATIC_BACKENDS:
            continue
        if isinstance(found := _usable(op, problem, backend, named=False), Decline):
            yield backend, found
        else:
            yield backend, found.decline(problem) or _configured(op, problem, found)
