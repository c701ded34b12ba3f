"""Rewrites the PTX that NVIDIA's assembler, ptxas, is known to turn into wrong machine code.

Triton and LLVM choose these instructions by themselves, from shapes and strides, so no way of writing a
kernel rules them out. Each rewrite keeps the meaning, and is made whatever the version of ptxas.
tests/build/test_assembler.py holds the smallest case of each fault.
"""

import re

_PACKED_INTEGERS = re.compile(r"\b(add|min|max)\.([su]16)x2\s+(%\w+),\s*(\S+),\s*(\S+);")
_CONSTANT_SUM = re.compile(r"\badd\.s64\s+(%\w+),\s*(%\w+),\s*(-?\d+);")
# A wgmma whose left operand is a list of registers, up to the end of its group.
_PRODUCT_OF_REGISTERS = re.compile(
    r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{.*?wgmma\.commit_group\.sync\.aligned;", re.DOTALL
)


def mended(ptx: str) -> str:
    return _wait_for_register_operands(_split_wide_constants(_unpack_integers(ptx)))


def _unpack_integers(ptx: str) -> str:
    """ptxas 12.8 to 13.0 can drop the constant from a sum of two packed 16-bit integers.

    LLVM packs indices that it knows to be small, such as the taps of a convolution with a short sum. Here
    each half gets an instruction of its own.
    """
    return _PACKED_INTEGERS.sub(
        r"{ .reg .b32 a, b; .reg .b16 a0, a1, b0, b1; mov.b32 a, \4; mov.b32 b, \5; "
        r"mov.b32 {a0, a1}, a; mov.b32 {b0, b1}, b; \1.\2 a0, a0, b0; \1.\2 a1, a1, b1; "
        r"mov.b32 \3, {a0, a1}; }",
        ptx,
    )


def _split_wide_constants(ptx: str) -> str:
    """Given 64-bit constants with different high halves to add to one value, ptxas 12.8 can lose the value.

    It then reads a register that nothing wrote. wgmma describes a tile in shared memory as its address plus
    such a constant, so this strikes where two layouts take turns at one address, as attention's keys and
    narrower values do. The product then reads a wrong tile, or faults. Here those sums are made in halves.
    """

    def halves(constant: str) -> tuple[int, int]:
        return divmod(int(constant) % 2**64, 2**32)

    highs = {halves(match[3])[0] for match in _CONSTANT_SUM.finditer(ptx)} - {0, 2**32 - 1}

    def in_halves(match: re.Match[str]) -> str:
        high, low = halves(match[3])
        if high not in highs:
            return match[0]
        return (
            f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {match[2]}; add.cc.u32 low, low, {low}; "
            f"addc.u32 high, high, {high}; mov.b64 {match[1]}, {{low, high}}; }}"
        )

    return _CONSTANT_SUM.sub(in_halves, ptx) if len(highs) > 1 else ptx


def _wait_for_register_operands(ptx: str) -> str:
    """Before 13.3, ptxas can reuse the registers that a running wgmma has yet to read.

    That is reported for products that run on into a loop's next step, as attention's second one does. Here
    each is waited for at once.
    """
    return _PRODUCT_OF_REGISTERS.sub(r"\g<0> wgmma.wait_group.sync.aligned 0;", ptx)
