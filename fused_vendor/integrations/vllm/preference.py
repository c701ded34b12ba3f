"""Only our native kernels are meant to beat vLLM's. Some calls are taken only if `auto` chooses those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fused_vendor.core.device import KNOWN_GPUS
from fused_vendor.core.op import Op, rewritten
from fused_vendor.integrations.verdicts import Left
from fused_vendor.integrations.vllm.heads import concrete
from fused_vendor.patterns.editor import Editor, our_op
from fused_vendor.patterns.match import Match
from fused_vendor.patterns.values import value_of
from fused_vendor.policy.backends import preferred
from fused_vendor.runtime.planning import rewrites_of
from fused_vendor.runtime.torch_ops import DEFINED

NOT_FASTER = "our kernels for it are not known to be faster"
_TOKENS = (1, 16, 128, 4096)


def require_native(op: Op[Any], arguments_for: Callable[[int], Any]) -> None:
    """Raises Left. `arguments_for` gives the op's tensors, on meta, and its options for so many tokens."""
    for tokens in _TOKENS:
        tensors, options = arguments_for(tokens)
        copied = rewritten(tensors, rewrites_of(op, tensors, options))
        problem = op.describe(KNOWN_GPUS["sm_90"], copied, options)  # the worker takes no other GPU
        if [*preferred(op, problem)][:1] != ["native"] or not (native := op.implementation("native")):
            raise Left(NOT_FASTER)
        if decline := native.decline(problem):
            raise Left(f"our kernel declines it: {decline.message}")


def on_meta(argument: Any, tokens: int) -> Any:
    if not isinstance(argument, Node):
        return argument
    value: Tensor = value_of(argument)
    shape, strides, offset = concrete((value.shape, value.stride(), value.storage_offset()), tokens)
    return torch.empty(0, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)


def why_not_native(match: Match) -> str | None:
    """Builds the match's calls to look at them, and takes them out again."""
    editor = Editor(match.ends()[0], match.place)
    try:
        match.build(editor)
        for node in filter(our_op, editor.added):
            op, given = DEFINED[our_op(node) or ""], node.args[:-2]

            def arguments_for(tokens: int, count: int = len(op.tensor_names), given: Any = given) -> Any:
                return (*[on_meta(each, tokens) for each in given[:count]],), given[count:]

            require_native(op, arguments_for)
    except Exception as error:  # Left, or whatever the op's check has against these operands
        return str(error).partition("\n")[0]
    finally:
        editor.undo()
    return None
