"""Runs the back end's patterns on the graph of a block, and makes the result quick to run as it is."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from fused_vendor import patterns
from fused_vendor.core.op import Op
from fused_vendor.core.torch_private import assume_constant_result
from fused_vendor.models import survey
from fused_vendor.patterns import routing
from fused_vendor.patterns.editor import erase, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.spellings import argument, name_of
from fused_vendor.patterns.values import is_identity
from fused_vendor.policy import races
from fused_vendor.policy.rewrites import why_not_here, why_not_in_eager
from fused_vendor.runtime import dispatch, torch_ops

_IS_FORCED = "fused_vendor.is_forced"  # in the meta of the calls that an optimized block has made


@dataclass(frozen=True)
class Rule:
    forced: bool
    anywhere: bool  # whether to decide as on a Hopper GPU in 16 bits, and so with no race


def rule_for(forced: bool, anywhere: bool = False) -> Rule:
    return Rule(forced, anywhere)


def rewrite(
    module: GraphModule, untouched: Collection[Node], rule: Rule, rival: races.Rival = races.Rival.EAGER
) -> list[patterns.Outcome]:
    referee = races.Referee(rival)

    def why_not(match: Match) -> str | None:
        if not match.covered.isdisjoint(untouched):
            return "a module on its way is left alone"
        if rule.forced or rule.anywhere:
            return None if rule.forced else why_not_in_eager(match)
        return why_not_here(match) or why_not_in_eager(match) or referee.why_not(match)

    outcomes = [*patterns.rewrite(module.graph, why_not)]
    referee.mark_winners()
    return outcomes


def _direct(op: Op[Any]) -> Callable[..., Any]:
    """torch's dispatcher would double what the call costs the host."""
    count = len(op.tensor_names)

    def call(*arguments: Any) -> Any:
        if op.trailing != (0, 0):
            return dispatch.call(op, *torch_ops.own_arguments(op, arguments))
        return dispatch.call(op, arguments[:count], arguments[count:-2], arguments[-2], None)

    call.__name__ = call.__qualname__ = op.name
    return call


def as_function(module: GraphModule) -> Callable[..., Any]:
    for node in [*module.graph.nodes]:
        if name := our_op(node):
            # The registered operator makes lists hashable, and checks what an op overwrites for overlaps.
            op = torch_ops.DEFINED[name]
            if not (op.overwrites or any(isinstance(each, list) for each in node.args)):
                node.target = _direct(op)
        elif name_of(node) == "dropout" and is_identity(node):
            node.replace_all_uses_with(argument(node))
            module.graph.erase_node(node)
        elif all(map(our_op, node.users)) and (ids := routing.before_idle_check(node)):
            node.replace_all_uses_with(ids)
            erase([node])
    races.pin(module.graph)
    module.recompile()
    for node in module.graph.nodes:
        node.meta.clear()  # which leads to the tensors that were traced
    return module.forward


# When the caller's own torch.compile or torch.export traces an optimized model, a block marks its calls.
# Those are rewritten once the graph is whole, just before the caller's back end gets it.


@assume_constant_result
def calls_so_far() -> int:
    """It is -1 if the trace is one of a block, which is then rewritten whole."""
    from fused_vendor.core.dynamo_private import current

    return -1 if current.is_own_trace() else len(_calls(current.graph_so_far().nodes))


def _calls(nodes: Iterable[Node]) -> list[Node]:
    return [each for each in nodes if each.op.startswith("call_")]


@assume_constant_result
def mark_calls(first: int, forced: bool, left: tuple[str, ...]) -> None:
    from fused_vendor.core.dynamo_private import current

    for node in _calls(current.graph_so_far().nodes)[first:]:
        path = f".{patterns.module_of(node)}."  # it starts somewhere above the block
        node.meta[_IS_FORCED] = None if any(f".{each}." in path for each in left) else forced
    current.before_backend(_rewrite_marked, unless="fused_vendor")


def _rewrite_marked(module: GraphModule) -> None:
    marks = {each: each.meta.pop(_IS_FORCED, None) for each in module.graph.nodes}
    untouched = {each for each, mark in marks.items() if mark is None}
    rewrite(module, untouched, rule_for(False not in marks.values()), races.Rival.under_inductor({}))
    races.pin(module.graph)
    module.recompile()


def within(module: GraphModule, paths: Collection[str]) -> set[Node]:
    return {each for each in module.graph.nodes if survey.is_within(patterns.module_of(each), paths)}
