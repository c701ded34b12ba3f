"""Keeps a run with no data from leaving a mark on the model or on the process."""

import contextlib
import gc
import logging
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fused_vendor.models.bytecode import globals_named_by

_CONTAINERS = (dict, list, set)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _put_back(container: Any, before: Any) -> None:
    if len(container) != len(before) or not all(map(operator.is_, _contents(container), _contents(before))):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(before)


class Snapshot:
    """The caches that code can reach around a view: through a closure, its class or a global name."""

    def __init__(self, module: nn.Module) -> None:
        modules = [*module.modules()]
        bases = {base for each in modules for base in type(each).__mro__[:-1]}
        classes = [each for each in bases if not each.__module__.startswith("torch.")]
        self._attributes = [(cls, {**vars(cls)}) for cls in classes]
        self._globals = [
            (space, name, space[name]) for cls in classes for space, name in globals_named_by(cls)
        ]
        values: list[Any] = [
            *map(vars, modules),
            *[value for owner in (*modules, *classes) for value in vars(owner).values()],
            *[value for _, _, value in self._globals],
        ]
        self._containers = [(each, each.copy()) for each in values if type(each) in _CONTAINERS]

    def restore(self) -> None:
        for container, before in self._containers:
            _put_back(container, before)
        for space, name, value in self._globals:
            space[name] = value
        for cls, before in self._attributes:
            for name, value in [*vars(cls).items()]:
                if name not in before:
                    delattr(cls, name)
                elif value is not before[name]:
                    setattr(cls, name, before[name])


@contextlib.contextmanager
def leaving_no_garbage() -> Iterator[None]:
    """With the collector paused, all that the code makes stays young, and so is quick to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def unnoticed(snapshot: Snapshot) -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                yield
    finally:
        logging.disable(level)
        snapshot.restore()
