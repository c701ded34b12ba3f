"""Finds, in a module of no known family, the linear layers whose result goes straight into an epilogue.

The trace is only read. What runs later is the module's own code.
"""

import copy
import dis
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.models import kinds
from fused_vendor.models.deferred import activation_of_call


def _instructions(module: nn.Module) -> list[dis.Instruction]:
    forward = inspect.unwrap(type(module).forward)
    return list(dis.get_instructions(forward)) if inspect.isfunction(forward) else []


def can_run_on_a_view(module: nn.Module) -> bool:
    """`super()` fails on a view, and a `forward` that sets attributes could keep a deferred result."""
    code = _instructions(module)
    return bool(code) and not any(each.opname == "STORE_ATTR" or each.argval == "super" for each in code)


def _is_simple(module: nn.Module) -> bool:
    """Whether one trace shows all that `forward` can do, and tracing leaves nothing behind."""
    if type(module) is nn.Sequential:
        return True
    if isinstance(module, fx.GraphModule):  # it makes, and pickles, its own class
        return False
    code = _instructions(module)
    scope = getattr(inspect.unwrap(type(module).forward), "__globals__", {})

    def is_harmless(instruction: dis.Instruction) -> bool:
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL":
            return any(scope.get(argument) is library for library in (torch, nn, F))
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            is_method = inspect.isfunction(getattr(type(module), argument, None))
            is_helper = is_method and not hasattr(nn.Module, argument)
            return not is_helper and not isinstance(vars(module).get(argument), (list, dict, set))
        return not any(word in name for word in ("JUMP", "FOR_ITER", "DEREF", "STORE_GLOBAL", "STORE_SUBSCR"))

    return can_run_on_a_view(module) and all(map(is_harmless, code))


class _ShallowTracer(fx.Tracer):
    proxy_buffer_attributes = True  # or tracing would update a real buffer

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _trace(module: nn.Module) -> fx.Graph | None:
    probe = copy.copy(module)  # the tracer stores constants on what it traces
    probe.training = False
    try:
        with torch.random.fork_rng(devices=[]):
            return _ShallowTracer().trace(probe)
    except Exception:  # other people's code can object to a proxy in any way
        return None


def _step(node: fx.Node, module: nn.Module) -> str | None:
    """What part of an epilogue a node is."""
    if node.op == "call_module" and len(node.args) == 1 and not node.kwargs and "." not in str(node.target):
        child = module.get_submodule(str(node.target))
        if kinds.is_linear(child):
            return "linear"
        return "nothing" if kinds.drop_rate(child) is not None else kinds.activation_of(child)
    if node.op != "call_function":
        return None
    if node.target is F.dropout:
        return None if node.kwargs.get("training", True) else "nothing"
    operands: list[Any] = list(node.args)
    if len(operands) == 2 and all(isinstance(each, fx.Node) for each in operands) and not node.kwargs:
        if node.target is operator.add:
            return "residual"
        if node.target is operator.mul:
            return "output_scale" if any(each.op == "get_attr" for each in operands) else "product"
    return activation_of_call(node.target, dict(node.kwargs)) if len(operands) == 1 else None


def _changes_no_input(node: fx.Node, steps: dict[fx.Node, str | None]) -> bool:
    if node.op == "get_attr" or steps[node] == "linear":
        return True
    # An activation may work in place, which is harmless on a value that only it uses.
    return steps[node] in ACTIVATIONS[1:] and all(
        steps[each] == "linear" and len(each.users) == 1 for each in node.all_input_nodes
    )


def _epilogue(linear: fx.Node, steps: dict[fx.Node, str | None]) -> list[fx.Node]:
    """The nodes after `linear` that one launch can absorb."""
    later_than = {"output_scale": 2, "product": 3, "residual": 3}
    chain, node, stage = [], linear, 0
    while len(node.users) == 1 and stage < 3:
        (user,) = node.users
        step = steps[user]
        between = node.next
        # Nothing that could change the layer's input may run while it waits.
        while between is not user and _changes_no_input(between, steps):
            between = between.next
        if step in (None, "linear") or between is not user:
            break
        if step != "nothing":
            if later_than.get(str(step), 1) <= stage:
                break
            stage = later_than.get(str(step), 1)
            chain.append(user)
        node = user
    return chain


def discover(module: nn.Module) -> dict[str, list[str]]:
    """By the name of each child that is worth deferring, the parts of its epilogue."""
    has_linear_layer = any(map(kinds.is_linear, module.children()))
    if not (has_linear_layer and _is_simple(module) and (graph := _trace(module))):
        return {}
    steps = {node: _step(node, module) for node in graph.nodes}
    linears = [node for node in graph.nodes if steps[node] == "linear"]
    chains = {node: _epilogue(node, steps) for node in linears}
    found: dict[str, list[str]] = {}
    for node, chain in chains.items():
        parts = [str(steps[each]) for each in chain]
        if parts[-1:] == ["product"]:
            is_gated = sum(other.args == node.args and chain[-1] in chains[other] for other in linears) == 2
            parts[-1:] = ["gating"] * is_gated
        # A layer that is called twice has one role for both calls.
        if parts and sum(other.target == node.target for other in linears) == 1:
            found[str(node.target)] = parts
    return found
