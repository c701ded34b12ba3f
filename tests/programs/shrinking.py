"""Takes lines out of a failing program for as long as it fails in the same way."""

import re

from tests.programs.trial import check


def _way_to_fail(source):
    try:
        verdict = check(source)
    except Exception:  # the line was needed
        return None
    first_line = (verdict.failure or "").partition("\n")[0]
    return verdict.failure and (verdict.raises, re.search("raises|is off|strides|shares|$", first_line)[0])


def _simpler(lines, index):
    """Without the line and what is indented under it, or with a step replaced by its first operand."""
    indent, end = re.match(" *", lines[index])[0], index + 1
    while lines[end].startswith(f"{indent} "):
        end += 1
    step = re.match(r"( *(t\d+) = ).*?\b(t\d+|x|y)\b", lines[index])
    if not (step and any(re.search(rf"\b{step[2]}\b", line) for line in lines[end:])):
        yield lines[:index] + lines[end:]
    elif lines[index] != step[1] + step[3]:
        yield [*lines[:index], step[1] + step[3], *lines[end:]]


def shrink(source):
    lines, way = source.split("\n"), _way_to_fail(source)
    first = next(index for index, line in enumerate(lines) if line.startswith("        self.index"))
    for index in range(lines.index('if __name__ == "__main__":') - 1, first, -1):
        is_frame = re.match(
            r" *($|#|def |class |return |super|x, y =|B, T|dtype,|model =|fused =|results)", lines[index]
        )
        for simpler in () if is_frame else _simpler(lines, index):
            if _way_to_fail("\n".join(simpler)) == way:
                lines = simpler
    return "\n".join(lines)
