"""Files that hold a JSON object on each line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from fused_vendor.cli.console import CommandError
from fused_vendor.core.files import bad_fields


def read(path: Path, schema: dict[str, Any]) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line.decode("utf-8-sig")))
        except ValueError as error:
            raise CommandError(f"{path}, line {number}, is not JSON in UTF-8 ({error})") from error
        if message := next(bad_fields(records[-1], schema), None):
            raise CommandError(f"{path}, line {number}: {message}")
    return records
