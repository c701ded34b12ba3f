"""Reading and writing files that users keep."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a crash, sees the old content or the new, never a part."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)


def read_versioned(
    path: Path, format_name: str, version: int, kind: str, error: type[Exception]
) -> dict[str, Any]:
    """A JSON file of this format and version. Otherwise it raises `error`, calling the file `kind`."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise error(f"{path} cannot be read as JSON ({cause})") from cause
    if not isinstance(content, dict) or content.get("format") != format_name:
        raise error(f"{path} is not {kind}")
    if content.get("version") != version:
        raise error(f"{path} has format version {content.get('version')}, and {version} is supported")
    return content
