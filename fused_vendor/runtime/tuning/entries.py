"""What an entry of the tuning file means, when a person may have edited it."""

import re
from collections.abc import Iterable
from typing import Any

from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.files import TEXT
from fused_vendor.core.op import operators
from fused_vendor.core.problems.gemm import rows_bucket
from fused_vendor.core.schemes import SCHEMES
from fused_vendor.core.spellings import name_among, shape_of

Entry = dict[str, Any]
Key = tuple[str, ...]

KEY_FIELDS = ("op", "bucket", "dtype", "kernel_version")
SCHEMA = {**dict.fromkeys(KEY_FIELDS, TEXT), "ranking": [{"backend": TEXT, "config": TEXT}]}
GEMM_OPS = ("linear", "gated_linear")  # in any format
# In the order in which GemmProblem.bucket writes them.
GEMM_FEATURES = (
    *("kn", *SCHEMES, *filter(None, ACTIVATIONS)),
    *("scale", "residual", "fp32out", "tf32", "unaligned", "xrow", "xgroup"),
    *("g32", "g64", "zeros", "order"),
)


def key(entry: Entry) -> Key:
    return tuple(entry[name] for name in KEY_FIELDS)


def understood(entry: Entry) -> tuple[Entry, list[str]]:
    """The entry as `tune` would spell it, and a message for each part that is unclear and left as it was."""
    doubts = []

    def name(field: str, text: str, names: Iterable[str]) -> str:
        known = list(names)
        if (found := name_among(text, known)) is None:
            doubts.append(f"{field} {text!r} is none of {', '.join(known)}")
        return found or text

    def gemm_bucket(text: str) -> str:
        shape_text, *words = re.split(r",(?!\s*\d)", text)
        if (shape := shape_of(shape_text)) is None:
            doubts.append(f"bucket {text!r} does not start with MxNxK")
            return text
        m, n, k = shape
        features = [name("bucket part", word, GEMM_FEATURES) for word in words if word.strip()]
        ordered = dict.fromkeys([*filter(features.__contains__, GEMM_FEATURES), *features])
        return ",".join([f"{rows_bucket(m)}x{n}x{k}", *ordered])

    ops = operators()
    op = name("op", entry["op"], ops)
    if op not in ops:
        return entry, doubts
    backends = [each.backend for each in ops[op].implementations]

    def ranked(place: Entry) -> Entry:
        backend = name("backend", place["backend"], backends)
        return place | {"backend": backend, "config": place["config"].strip().lower()}

    spelled = {
        "op": op,
        "bucket": gemm_bucket(entry["bucket"])
        if ops[op].function.__name__ in GEMM_OPS
        else entry["bucket"].strip().lower(),
        "dtype": name("dtype", entry["dtype"], map(dtype_name, DTYPES)),
        "kernel_version": entry["kernel_version"].strip().lower(),
        "ranking": [ranked(place) for place in entry["ranking"]],
    }
    return entry | spelled, doubts
