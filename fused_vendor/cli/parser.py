"""An argument parser that drops no repeated flag in silence, and takes names as people spell them."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fused_vendor.cli.console import show
from fused_vendor.core.spellings import name_among


class _StoreLast(argparse.Action):
    """Scripts override a flag by repeating it, so that is no error."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is not self.default and earlier != values:
            show(f"warning: {flag} takes one value, so {values} is used and {earlier} is not", sys.stderr)
        setattr(namespace, self.dest, values)


class _CollectNames(argparse.Action):
    """Unlike argparse's "extend", it replaces the default and drops duplicates."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        names = [] if earlier is self.default else earlier
        setattr(namespace, self.dest, list(dict.fromkeys(sum(values, names))))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreLast)


def one_of(choices: Iterable[str]) -> dict[str, Any]:
    """Options of `add_argument` for a flag that takes one name."""
    names = list(choices)

    def parse(text: str) -> str:
        if (name := name_among(text, names)) is None:
            raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from {', '.join(names)})")
        return name

    return {"type": parse, "metavar": f"{{{','.join(names)}}}"}


def any_of(choices: Iterable[str]) -> dict[str, Any]:
    """The same for several names: after one flag, joined by commas, or after the flag again."""
    single = one_of(choices)

    def parse(text: str) -> list[str]:
        return [single["type"](each) for each in text.replace(",", " ").split() or [text]]

    return single | {"type": parse, "nargs": "+", "action": _CollectNames}


def user_path(text: str) -> Path:
    """A shell leaves the tilde in `--flag=~/name`."""
    return Path(os.path.expanduser(text))
