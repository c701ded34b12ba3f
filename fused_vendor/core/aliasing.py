"""Finds out whether writing one tensor could change another, or itself."""

import torch


def span_bytes(tensor: torch.Tensor) -> int:
    """The distance from the first byte to just past the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _dimensions(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each dimension that has several elements, smallest stride first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.element_size(), size) for stride, size in pairs if size > 1)


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = tensor.element_size()
    for stride, size in _dimensions(tensor):
        if stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether `b`, which broadcasts to `a`, is `a` element for element."""
    if a.data_ptr() != b.data_ptr() or a.dtype != b.dtype or a.numel() != b.numel():
        return False
    dimensions = zip(reversed(b.shape), reversed(a.stride()), reversed(b.stride()), strict=False)
    return all(size == 1 or ours == theirs for size, ours, theirs in dimensions)


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Never wrongly False. It tells apart column slices of one buffer, whose spans interleave."""
    distance = b.data_ptr() - a.data_ptr()
    if not a.numel() or not b.numel() or not -span_bytes(b) < distance < span_bytes(a):
        return False

    def width(tensor: torch.Tensor, period: int) -> int:
        within = sum((size - 1) * stride for stride, size in _dimensions(tensor) if stride % period)
        return within + tensor.element_size()

    periods = {stride for stride, _ in _dimensions(a) + _dimensions(b) if stride}
    return not any(width(a, period) <= distance % period <= period - width(b, period) for period in periods)
