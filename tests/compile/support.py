"""Runs code through the patterns, and tells what became of it."""

import contextlib
import logging
from collections import Counter
from logging.handlers import BufferingHandler

import torch

from fused_vendor import patterns
from fused_vendor.compile import FORCE, backend

FORCED = {FORCE: True}
# Inductor then calls torch for what is left, which spares a test the C++ compiler.
QUICK = FORCED | {"fallback_by_default": True}


def rewritten(outcomes):
    return Counter(each.what for each in outcomes if each.rewritten)


def reasons(outcomes):
    return "\n".join(each.reason for each in outcomes if each.reason)


@contextlib.contextmanager
def reported():
    """Gives a list, which afterwards holds what the back end has logged."""
    logger, handler, outcomes = logging.getLogger("fused_vendor.compile"), BufferingHandler(10**6), []
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield outcomes
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        outcomes += [each for record in handler.buffer for each in record.outcomes]


def compiled(function, options=QUICK, **settings):
    return torch.compile(function, backend=backend, options=options, **{"fullgraph": True} | settings)


def only_rewritten(function, why_not=lambda match: None, **settings):
    """`function` with its graph rewritten and then run as it is, and a list that receives the outcomes."""
    outcomes = []

    def rewrite(module, inputs):
        outcomes.extend(patterns.rewrite(module.graph, why_not))
        assert "could not be read" not in reasons(outcomes)
        module.recompile()
        return module

    torch.compiler.reset()
    return torch.compile(function, backend=rewrite, **{"fullgraph": True} | settings), outcomes
