"""Reading and writing files that users keep."""

import contextlib
import json
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO


def is_same_file(path: Path, stream: TextIO | None) -> bool:
    try:
        return stream is not None and os.path.samestat(path.stat(), os.fstat(stream.fileno()))
    except (OSError, ValueError):
        return False


def _standard_stream(path: Path) -> TextIO | None:
    return next((stream for stream in (sys.stdout, sys.stderr) if is_same_file(path, stream)), None)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or this process's own output, which must never be replaced."""
    return os.path.exists(path) and (not path.resolve().is_file() or _standard_stream(path) is not None)


def check_writable(path: Path, *, new_folders: bool = False) -> None:
    """Raises OSError now if writing would fail later. With `new_folders`, its folders may be absent."""
    if _standard_stream(path):
        return
    try:
        with contextlib.suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if stat.S_ISDIR(mode) or stat.S_ISSOCK(mode) or not os.access(path, os.W_OK):
                raise OSError("it is not a writable file")
        if not is_stream(path):
            folder = next(each for each in path.resolve().parents if each.exists() or not new_folders)
            # Only trying tells: /proc looks writable to root.
            tempfile.TemporaryDirectory(dir=folder).cleanup()
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader, or a crash, sees the old content or the new, never a part. A stream is written through."""
    data = content.encode() if isinstance(content, str) else content
    if is_stream(path):
        standard = _standard_stream(path)
        with open(os.dup(standard.fileno()) if standard else path, "wb") as stream:
            stream.write(data)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            old = path.stat()
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(path)


@dataclass(frozen=True)
class Kind:
    """What a field of a JSON file must hold."""

    description: str
    holds: Callable[[Any], bool]


# These compare types exactly, since Python counts true and false as integers.
TEXT = Kind("text", lambda value: type(value) is str)
FLAG = Kind("true or false", lambda value: type(value) is bool)
LIST = Kind("a list", lambda value: type(value) is list)
OBJECT = Kind("an object", lambda value: type(value) is dict)
NUMBER = Kind("a number", lambda value: type(value) in (int, float))
AMOUNT = Kind("a number from 0 up", lambda value: NUMBER.holds(value) and 0 <= value <= sys.float_info.max)
POSITIVE = Kind("a positive number", lambda value: AMOUNT.holds(value) and value > 0)


def bad_fields(value: Any, schema: Any, where: str = "") -> Iterator[str]:
    """A message for each field that does not fit `schema`.

    A schema is a Kind, a list that holds the schema of its items, or a dict of schemas by field name.
    A field whose name ends in "?" may be null or absent. Other fields than those named are allowed.
    """
    kind = LIST if isinstance(schema, list) else OBJECT if isinstance(schema, dict) else schema
    if not kind.holds(value):
        found = "the text " * isinstance(value, str) + json.dumps(value)[:60]
        yield f"{where or 'it'} must be {kind.description}, not {found}"
    elif isinstance(schema, list):
        for index, item in enumerate(value):
            yield from bad_fields(item, schema[0], f"{where}[{index}]")
    elif isinstance(schema, dict):
        for key, inner in schema.items():
            name = key.removesuffix("?")
            if key.endswith("?") and value.get(name) is None:
                continue
            field = f"{where}.{name}" if where else name
            yield from bad_fields(value[name], inner, field) if name in value else [f"{field} is missing"]


def read_versioned(
    path: Path, format_name: str, version: int, kind: str, error: type[Exception], schema: Any = OBJECT
) -> dict[str, Any]:
    """A JSON file of this format, version and schema. Otherwise it raises `error`, calling it `kind`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"{path} cannot be read as JSON ({cause})") from cause
    if not isinstance(content, dict) or content.get("format") != format_name:
        raise error(f'{path} is not {kind}: it lacks "format": "{format_name}"')
    if message := next(bad_fields(content, {"version": NUMBER}), None):
        raise error(f"{path}: {message}")
    if content["version"] != version:
        raise error(f"{path} has format version {content['version']}, and {version} is supported")
    if message := next(bad_fields(content, schema), None):
        raise error(f"{path}: {message}")
    return content
