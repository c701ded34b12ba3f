"""Descriptions of calls without their tensors, which ops make and back ends take."""


def power_of_two_at_least(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()
