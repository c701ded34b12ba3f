"""Lets all of a model's layers share one trace, though each picks its own part of the KV cache.

Dynamo ties a trace to any number that indexes a list. So while a trace is made, tested or run, the cache's
lists are wrapped: the layer's own entry is then found by comparing two numbers, which ties it to neither.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

INDEX = "layer_idx"
_MODULE = "transformers.cache_utils"


class _Entries:
    """It acts as the list or dict that it wraps. Any other use fails the trace."""

    def __init__(self, entries: Any, index: int) -> None:
        self.entries, self.layer_idx, self.own = entries, index, entries[index]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.entries[index]

    def get(self, index: Any, default: Any = None) -> Any:
        return self.own if index == self.layer_idx else self.entries.get(index, default)

    def __setitem__(self, index: Any, value: Any) -> None:
        if index == self.layer_idx:
            self.own = value
        else:
            self.entries[index] = value


Wrapped = list[tuple[dict[str, Any], str, _Entries]]


def numbered_part(block: nn.Module) -> str | None:
    """The path of the module that knows the block's place in its model."""
    return next((name for name, each in block.named_modules() if type(vars(each).get(INDEX)) is int), None)


def _tables(arguments: Iterable[Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for each in arguments:
        if type(each).__module__ == _MODULE:
            own = each.__dict__
            if type(own.get("layers")) is list:
                yield own, "layers"
            elif type(own.get("is_updated")) is dict:
                yield own, "is_updated"
                yield from _tables(own.values())


def wrap(arguments: Iterable[Any], index: int) -> Wrapped | None:
    """None if a cache has no entry for this layer yet. It then grows, which no two layers do alike."""
    try:
        wrapped = [(own, name, _Entries(own[name], index)) for own, name in _tables(arguments)]
    except LookupError:
        return None
    for own, name, entries in wrapped:
        own[name] = entries
    return wrapped


def unwrap(wrapped: Wrapped) -> None:
    for own, name, each in wrapped:
        each.entries[each.layer_idx] = each.own
        if own[name] is each:
            own[name] = each.entries
