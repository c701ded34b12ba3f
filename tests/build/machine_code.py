"""Follows every path through a library's machine code, to find two races that the source does not show.

ptxas before 13.3 can reuse a register that wgmma still reads. And any ptxas may release a stage to TMA while
a load from it is still queued.
"""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

# Their first operand is read, or is no register.
WRITE_NO_REGISTER = re.compile(r"ST|RED|BAR|BRA|WARPSYNC|UTMA|SYNCS|NANOSLEEP")


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    operands: str


class Product(NamedTuple):
    sums: frozenset = frozenset()
    left: frozenset = frozenset()


def kernels_of(library):
    """Each kernel's instructions, by address."""
    tools = triton.knobs.nvidia
    environment = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    listing = subprocess.run(
        [tools.cuobjdump.path, "--dump-sass", library],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return [parsed(text) for text in listing.stdout.split("Function :")[1:]]


def parsed(text):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)(.*?);", text)
    return {int(at, 16): Instruction(bool(guard), name, operands) for at, guard, name, operands in lines}


def registers(text, count=1):
    return frozenset(int(first) + i for first in re.findall(r"\bR(\d+)", text) for i in range(count))


def written(instruction):
    if WRITE_NO_REGISTER.match(instruction.name):
        return frozenset()
    operands = [each for each in instruction.operands.split(",") if not re.fullmatch(r"\s*U?P\w\s*", each)]
    if re.search(r"\.128|M88?\.4|MT88\.4|HMMA", instruction.name):
        count = 4
    else:
        count = 2 if re.search(r"\.64|WIDE|CS2R$|M88\.2", instruction.name) else 1
    return registers("".join(operands[:1]), count)


def product_of(instruction):
    sums, left, *_ = instruction.operands.split(",")
    return Product(
        registers(sums, int(re.search(r"64x(\d+)x", instruction.name)[1]) // 2), registers(left, 4)
    )


def successors(at, instruction):
    is_branch = instruction.name.startswith("BRA")
    if is_branch:
        yield int(instruction.operands.split()[-1], 16)
    may_go_on = instruction.is_conditional or "," in instruction.operands
    if may_go_on or not (is_branch or instruction.name == "EXIT"):
        yield at + 16


def clashes(code):
    """The instructions that write a running product's left operand, or use its sums."""
    found, seen, paths = set(), set(), [(0, (Product(),))]
    while paths:
        at, groups = path = paths.pop()  # the last group is still open
        if path in seen or at not in code:
            continue
        seen.add(path)
        instruction = code[at]
        if "GMMA" in instruction.name:
            joined = Product(*map(frozenset.union, groups[-1], product_of(instruction)))
            groups = (*groups[:-1], joined, *[Product()] * ("gsb0" in instruction.operands))
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(instruction.operands.split(",")[1], 16) :]
        else:
            writes = written(instruction)
            uses = writes | registers(instruction.operands)
            if any(writes & each.left or uses & each.sums for each in groups):
                found.add(f"{at:#x}: {instruction.name}{instruction.operands}")
        paths += [(each, groups) for each in successors(at, instruction)]
    return sorted(found)


def early_releases(code):
    """The arrivals on a barrier that can come while a load from shared memory is still queued."""
    found, seen, paths = set(), set(), [(0, frozenset())]
    while paths:
        at, awaited = path = paths.pop()  # loads end in order, so only the latest one's registers count
        if path in seen or at not in code:
            continue
        seen.add(path)
        instruction = code[at]
        width = 4 if re.search(r"HMMA|128", instruction.name) else 1
        if registers(instruction.operands, width) & awaited or instruction.name.startswith(("MEMBAR", "BAR")):
            awaited = frozenset()
        if instruction.name.startswith("LDS"):
            awaited = written(instruction)
        if awaited and instruction.name.startswith("SYNCS.ARRIVE"):
            found.add(f"{at:#x}")
        paths += [(each, awaited) for each in successors(at, instruction)]
    return sorted(found)
