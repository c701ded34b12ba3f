"""Descriptions of calls without their tensors, which ops make and back ends take."""

# Kernels hold row and column numbers in 32 bits, with room for a ragged last tile.
MAX_EXTENT = 2**31 - 2**16


def power_of_two_at_least(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()
