"""Chooses a back end and a configuration for a problem. Nothing here compiles or launches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fused_vendor.backends import KERNEL_BACKENDS
from fused_vendor.core.op import Implementation, Op
from fused_vendor.core.reasons import BackendError, Decline
from fused_vendor.runtime.tuning import store

CONFIGS_SHOWN = 12


@dataclass(frozen=True)
class Choice:
    implementation: Implementation[Any]
    config: str
    source: str  # "pinned", "tuned" or "heuristic"


def _unusable(op: Op[Any], problem: Any, backend: str, *, named: bool) -> Decline | None:
    if op.implementation(backend) is None:
        return Decline("not_implemented", f"it has no kernel for {op.name}")
    return KERNEL_BACKENDS[backend].obstacle(problem.device, named=named)


def _decline(op: Op[Any], problem: Any, backend: str, *, named: bool) -> Decline | None:
    if unusable := _unusable(op, problem, backend, named=named):
        return unusable
    implementation = op.implementation(backend)
    assert implementation is not None
    return implementation.decline(problem)


def _raise_if(decline: Decline | None, op: Op[Any], backend: str) -> None:
    if decline:
        raise BackendError(
            decline.reason, f"backend {backend!r} cannot run this {op.name}: {decline.message}"
        )


def require_usable(op: Op[Any], problem: Any, backend: str) -> None:
    """Raises unless the back end has this op, on this device."""
    _raise_if(_unusable(op, problem, backend, named=True), op, backend)


def _configured(op: Op[Any], problem: Any, backend: str) -> Choice:
    implementation = op.implementation(backend)
    assert implementation is not None
    tuned = store.lookup(op, problem).get(backend)
    if tuned is not None and implementation.accepts(problem, tuned):
        return Choice(implementation, tuned, "tuned")
    return Choice(implementation, implementation.default_config(problem), "heuristic")


def choose_named(op: Op[Any], problem: Any, backend: str, config: str | None) -> Choice:
    _raise_if(_decline(op, problem, backend, named=True), op, backend)
    if config is None:
        return _configured(op, problem, backend)
    implementation = op.implementation(backend)
    assert implementation is not None
    if not implementation.accepts(problem, config):
        valid = list(implementation.configs(problem))
        shown = ", ".join(valid[:CONFIGS_SHOWN]) + (", ..." if len(valid) > CONFIGS_SHOWN else "")
        raise ValueError(
            f"config must be one that {backend} has for this {op.name} ({shown}), got {config!r}"
        )
    return Choice(implementation, config, "pinned")


def choose_auto(op: Op[Any], problem: Any) -> Iterator[tuple[str, Choice | Decline]]:
    """Each back end in order of preference, with its choice or why it has none."""
    ranked = list(dict.fromkeys([*store.lookup(op, problem), *op.rank(problem)]))
    for backend in ranked:
        yield backend, _decline(op, problem, backend, named=False) or _configured(op, problem, backend)
