"""Finds a model's blocks: the largest parts that hold no stack of layers, and so are quick to trace."""

import dis
import functools
import inspect
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

from torch import nn

from fused_vendor import integrations
from fused_vendor.integrations.verdicts import class_of

EXCLUDED = "it is excluded"
_NEVER_FUSED = (nn.Embedding, nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def is_within(path: str, paths: Collection[str]) -> bool:
    return any(path == each or not each or path.startswith(f"{each}.") for each in paths)


def below(path: str, paths: Collection[str]) -> tuple[str, ...]:
    """Those of the paths that lead through `path`, from there on."""
    start = f"{path}." if path else ""
    return (*[each.removeprefix(start) for each in paths if each.startswith(start)],)


def member(module: Any, path: Iterable[str]) -> Any:
    """nn.Module's own way to find a child is slow. None if the child has been replaced by another kind."""
    for name in path:
        module = module._modules[name] if module is not None and name in module._modules else None
    return module


def _why_replaced(module: nn.Module) -> str | None:
    """accelerate removes its hooks by storing the class's own method on the instance."""
    stored = vars(module).get("forward")
    is_own = (
        inspect.ismethod(stored) and stored.__self__ is module and stored.__func__ is type(module).forward
    )
    return None if stored is None or is_own else "its forward has been replaced"


def why_out_of_reach(module: nn.Module) -> str | None:
    """Why a `forward` of ours in its class would not be called."""
    return None if integrations.has_accelerates_hook(module) else _why_replaced(module)


def why_intercepted(module: nn.Module) -> str | None:
    """Why calling it would run more than its class's `forward`."""
    has_hooks = integrations.has_accelerates_hook(module) or any(map(vars(module).get, _HOOKS))
    return "it has hooks" if has_hooks else _why_replaced(module)


def first_intercepted(block: nn.Module) -> tuple[str, str] | None:
    """The path of a module inside it, and why. The block's own hooks run around its `forward`."""
    reasons = ((path, why_intercepted(each)) for path, each in block.named_modules() if path)
    return next(((path, reason) for path, reason in reasons if reason), None)


def looks_like_norm(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    return not module._modules and any(each in name for each in ("rmsnorm", "layernorm"))


def _may_hold_a_pattern(module: nn.Module) -> bool:
    """Only to spare a trace: all of torch's other layers are single calls that no op of ours computes."""
    if isinstance(module, nn.Conv2d):
        return module.stride == module.kernel_size != (1, 1)
    if isinstance(module, nn.Linear) or looks_like_norm(module):
        return True
    is_torchs = class_of(module).__module__.startswith("torch.nn.") or isinstance(module, _NEVER_FUSED)
    return not is_torchs and any(each is not None for each in module._parameters.values())


def _matrices_in(module: nn.Module) -> int:
    """A layer with an adapter is still one layer."""
    own = [each for name, each in module.named_parameters() if "lora_" not in name]
    return sum(not nn.parameter.is_lazy(each) and each.dim() > 1 for each in own)


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        return False
    layers = Counter(
        class_of(each)
        for each in module.children()
        if not integrations.why_opaque(each) and _matrices_in(each) > 1
    )
    return bool(layers) and (layers.total() == len(module) or max(layers.values()) > 1)


def _weights(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if not nn.parameter.is_lazy(each)]


@functools.lru_cache(256)
def _asks_for_a_class(forward: Any) -> bool:
    """Then it could tell a changed module by its subclass. Asking for the name is safe: that stays."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    steps = [*dis.get_instructions(code)] if code else []
    return any(
        (step.argval == "__class__" and step.opname == "LOAD_ATTR")
        or (step.argval == "type" and step.opname == "LOAD_GLOBAL")
        for at, step in enumerate(steps)
        if "__name__" not in [each.argval for each in steps[at : at + 5]]
    )


def is_block(module: nn.Module) -> bool:
    pickles_its_own_way = class_of(module).__reduce__ is not object.__reduce__  # as a GraphModule does
    if type(module).forward is nn.Module.forward or pickles_its_own_way:
        return False
    # The first sets its own class, and the second is one call that no pattern can see into.
    if isinstance(module, (nn.modules.lazy.LazyModuleMixin, nn.MultiheadAttention)):
        return False
    if why_out_of_reach(module) or _asks_for_a_class(class_of(module).forward):
        return False
    parts = [*module.modules()]
    return any(map(_may_hold_a_pattern, parts)) and not any(map(_is_stack, parts))


def blocks_in(
    module: nn.Module, left: Collection[str], path: str = "", is_asked: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones below it, but for those at the paths that are `left` alone."""
    forward = class_of(module).forward
    is_asked = is_asked if forward is nn.Module.forward else _asks_for_a_class(forward)
    for name, child in module.named_children():
        if (inner := joined(path, name)) not in left and not integrations.why_opaque(child):
            is_taken = not is_asked and is_block(child)
            yield from [(inner, child)] if is_taken else blocks_in(child, left, inner, is_asked)


def kind_of(block: nn.Module) -> Hashable:
    """Blocks of one kind try each other's traces. The guards decide whether one fits."""
    parts = [
        (path, class_of(each), why_intercepted(each) if path else None)
        for path, each in block.named_modules()
    ]
    return (*parts, *[(each.shape, type(each), each.dtype) for each in _weights(block)])


def linear_weights_of(module: nn.Module) -> int:
    """How many of its own weights it multiplies by, in matrix products."""
    is_layer = hasattr(module, "in_features") or isinstance(module, nn.MultiheadAttention)
    if not (is_layer or integrations.stores_transposed(module) or integrations.holds_experts(module)):
        return 0
    if isinstance(getattr(module, "out_features", None), int) and not module._modules:
        return module.in_features * module.out_features  # type: ignore[operator, return-value]
    own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
    return sum(
        map(math.prod, [*[each.shape for each in own if each.dim() > 1], *integrations.packed_stacks(module)])
    )
