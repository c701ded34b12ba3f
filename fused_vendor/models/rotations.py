"""Finds, in the traces of a block, the modules whose results get a rotary embedding.

A trace knows no shapes, so this only says what is worth watching, and that watching does no harm.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_vendor.models.epilogues import Epilogue
from fused_vendor.models.symbols import INSPECTED, PATH
from fused_vendor.models.tracing import LAYER, Trace
from fused_vendor.models.watched import VIEWS
from fused_vendor.patterns import effects
from fused_vendor.patterns.effects import is_in_place
from fused_vendor.patterns.rotary import joined_pair
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import sole_user

STEP, CAST = "rotary embedding", "cast"


@dataclass(frozen=True)
class _Rotation:
    x: Node
    noted: frozenset[Node]  # the calls that a Term stands for
    is_cast: bool


def _module_of(node: Node) -> str | None:
    """A norm is traced as a clone."""
    return node.meta[PATH] if LAYER in node.meta or (node.target is torch.clone and node.meta[PATH]) else None


def _watched_inputs(node: Node) -> Sequence[Any]:
    """If these are watched, so is `node`."""
    name = name_of(node)
    if name == "cat":
        return argument(node) if isinstance(argument(node), (tuple, list)) else ()
    return [argument(node)] if name in VIEWS and not is_in_place(node) else ()


def _origins(node: Any) -> set[str | None]:
    if not isinstance(node, Node):
        return {None}
    return set().union(*map(_origins, inputs)) if (inputs := _watched_inputs(node)) else {_module_of(node)}


def _back_through(node: Node, names: Sequence[str], noted: set[Node]) -> Any:
    while name_of(node) in names:
        noted.add(node)
        node = argument(node)
    return node


def _rotation_at(total: Node) -> _Rotation | None:
    terms = [argument(total), argument(total, "other")] if name_of(total) == "add" else []
    if [*map(name_of, terms)] != ["mul", "mul"]:
        return None
    is_cast = name_of(sole_user(total)) in ("to", "type_as")
    noted = {*terms, *[total] * is_cast}
    x = _back_through(argument(terms[0]), ["float"], noted)
    joined = _back_through(argument(terms[1]), ["float", "flatten"], noted)
    if not (joined_pair(joined, "cat") or joined_pair(joined, "stack")):
        return None
    noted |= {joined, argument(joined)[0]}
    if any(each.meta.get(INSPECTED) or len(each.users) > 1 for each in noted):
        return None
    node = min(noted)
    while node < total:
        if effects.writes_of(node := node.next):
            return None
    return _Rotation(x, frozenset(noted), is_cast)


def _spoiled(trace: Trace, paths: set[str], noted: set[Node]) -> Iterator[str | None]:
    """Those whose watched result would escape, or would become a Term that no rotation takes."""
    for node in trace.graph.nodes:
        if (origins := _origins(node)) <= paths:
            names = [name_of(user) for user in node.users if user not in noted]
            # A slice may be a Half, which is no tensor, and whose view is taken late.
            is_noticed = name_of(node) == "getitem" and node.meta.get(INSPECTED)
            is_noticed = is_noticed or any(is_in_place(user) for user in node.users if user not in noted)
            if trace.sees_through or is_noticed or {*names} & {None, "neg", "mul", "float"}:
                yield from origins


def read(traces: Sequence[Trace]) -> dict[str, Epilogue]:
    """By the module's path."""
    found = [[*filter(None, map(_rotation_at, trace.graph.nodes))] for trace in traces]
    by_path: dict[str, list[_Rotation]] = {}
    for rotation in (each for rotations in found for each in rotations):
        if None not in (origins := _origins(rotation.x)):
            for path in sorted(filter(None, origins)):
                by_path.setdefault(path, []).append(rotation)
    paths = {*by_path}
    for trace, rotations in zip(traces, found, strict=True) if paths else ():
        paths -= {*_spoiled(trace, paths, set().union(*[each.noted for each in rotations]))}
    return {
        path: Epilogue(
            (STEP, *[CAST] * all(each.is_cast for each in rotations)),
            frozenset([path, *[node.meta[PATH] for each in rotations for node in each.noted]]),
        )
        for path, rotations in by_path.items()
        if path in paths
    }
