"""Traces a block on made-up arguments, so that the report can speak before the model's first call.

Nothing is run, and the trace is not kept. A wrong guess only leaves the report saying that it must wait.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fused_vendor.integrations.verdicts import class_of
from fused_vendor.models import graphs, survey, traces
from fused_vendor.models.blocks import BlockFusion
from fused_vendor.models.patching import Forward

_BATCH, _LENGTH = 2, 256


def _shapes(block: nn.Module) -> Iterator[tuple[int, ...]]:
    """Of its first argument: an image, tokens, or a grid of them. Its first layer tells the width."""
    layers = [each for each in block.modules() if not each._modules]
    first = next((each for each in layers if each._parameters or survey.looks_like_norm(each)), block)
    if isinstance(first, nn.Conv2d):
        size = getattr(block, "img_size", None) or getattr(block, "image_size", None) or 64
        yield _BATCH, first.in_channels, *((size, size) if isinstance(size, int) else size)
        return
    sizes: list[Any] = [getattr(first, "normalized_shape", None), getattr(first, "in_features", None)]
    sizes += [each.shape[0] for each in first.parameters()]
    features = next(filter(None, sizes), 64)
    features = features if isinstance(features, tuple) else (features,)
    yield from [(_BATCH, _LENGTH, *features), (_BATCH, 16, 16, *features), (_BATCH, *features, 16, 16)]


def _by_name(name: str, is_needed: bool, x: Tensor, block: nn.Module) -> Any:
    """Libraries name a block's other arguments much alike."""
    if name == "position_embeddings":
        head = next((vars(each)["head_dim"] for each in block.modules() if "head_dim" in vars(each)), None)
        return head and (*[x.new_empty(1, _LENGTH, head) for _ in ("cos", "sin")],)
    if not is_needed or "mask" in name:
        return None
    return x.new_empty(_BATCH, x.shape[-1]) if "emb" in name else torch.empty_like(x)


def _guesses(block: nn.Module, function: Forward) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    parameters = [*inspect.signature(function).parameters.values()][2:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    weights = [each for each in block.parameters() if each.is_floating_point()]
    dtype = next((each.dtype for each in weights if each.itemsize > 1), torch.bfloat16)
    for shape in _shapes(block):
        x = torch.empty(shape, dtype=dtype, device=weights[0].device if weights else "cpu")
        values = {each: _by_name(each.name, each.default is each.empty, x, block) for each in named}
        yield (
            (x,),
            {
                each.name: value
                for each, value in values.items()
                if value is not None or each.default is each.empty
            },
        )


@contextlib.contextmanager
def _in_eval_mode(block: nn.Module) -> Iterator[None]:
    """`train` may be overridden to do more."""
    training = [each for each in block.modules() if each.training]
    try:
        for each in training:
            each.training = False
        yield
    finally:
        for each in training:
            each.training = True


def fill(fusion: BlockFusion, block: nn.Module) -> None:
    """Unless a real call has been traced since."""
    if (findings := fusion.findings).is_traced or findings.failure:
        return
    function, rule = fusion.traceable(class_of(block)), graphs.rule_for(fusion.forced, anywhere=True)
    with _in_eval_mode(block), torch.no_grad(), contextlib.suppress(Exception):
        for args, kwargs in _guesses(block, function):
            with contextlib.suppress(Exception):
                arguments = {"function": function, "module": block, "args": args, "kwargs": kwargs}
                traces.make(arguments, fusion.excluded, rule, findings, traces.new_series())
                break
    findings.is_forecast = True
