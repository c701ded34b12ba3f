"""The forms of attention's operands: broadcasting, any rank, and torch's causal masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.layouts import row_levels
from fused_vendor.core.op import Options, Rewrite, Tensors
from fused_vendor.ops.attention_scoring import Scoring

Shape = tuple[int, ...]


def _padded(shape: Sequence[int], dims: int) -> Shape:
    return (*[1] * (dims - len(shape)), *shape)


def leading_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[Shape, Shape]:
    """All but the last two dimensions after broadcasting: q's, and those of k and v.

    They differ only where k and v have fewer heads. With under four dimensions, there are no heads.
    """
    count = max(q.dim(), k.dim(), v.dim()) - 2
    of_q, of_k, of_v = [_padded(each.shape[:-2], count) for each in (q, k, v)]
    queries, keys = [], []
    for dim in range(count):
        shared = of_v[dim] if of_k[dim] == 1 else of_k[dim]
        size = shared if of_q[dim] == 1 else of_q[dim]
        is_heads = count > 1 and dim == count - 1
        if of_v[dim] != shared and of_v[dim] != 1:
            raise ValueError(f"v must broadcast with k's shape {list(k.shape)}, got {list(v.shape)}")
        name, tensor = ("v", v) if of_k[dim] == 1 else ("k", k)
        if is_heads and shared != size and (shared == 0 or size % shared):
            raise ValueError(f"{name} must have a number of heads that divides {size}, got {shared}")
        if not is_heads and shared != size and shared != 1:
            raise ValueError(
                f"{name} must broadcast with q's shape {list(q.shape)}, got {list(tensor.shape)}"
            )
        queries.append(size)
        keys.append(shared if is_heads else size)
    return tuple(queries), tuple(keys)


def broadcast(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Views with the same leading dimensions, heads aside."""
    of_q, of_keys = leading_shapes(q, k, v)
    return [
        each if each.shape[:-2] == leading else each.expand(*leading, -1, -1)
        for each, leading in ((q, of_q), (k, of_keys), (v, of_keys))
    ]


def in_four_dims(tensor: Tensor) -> Tensor:
    """As [batch, head, position, feature]."""
    if tensor.dim() >= 4:
        return tensor.flatten(0, -4)
    return tensor.unsqueeze(1) if tensor.dim() == 3 else tensor[None, None]


def batch_copies(tensors: Tensors) -> dict[int, Rewrite]:
    """Kernels take one stride for the batch, which several batch dimensions may not have."""
    batch = leading_shapes(*tensors[:3])[0][:-1]
    return {
        position: lambda each: each.expand(*batch, *_padded(each.shape[-3:], 3)).contiguous()
        for position, tensor in enumerate(tensors)
        if len(batch) > 1 and tensor is not None and len(row_levels(tensor, (*batch, 1, 1, 1))) > 1
    }


def check_rank(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2:
        raise ValueError(f"{name} must have shape [..., S, D], got {list(tensor.shape)}")


def from_causal_bias(bias: Any, q: Tensor, k: Tensor, options: Options) -> tuple[Tensor | None, Options]:
    """The mask and options that mean the same as one of torch's causal masks."""
    if not hasattr(bias, "variant"):
        raise TypeError(
            "mask must come straight from causal_upper_left or causal_lower_right: a copy or a view of one "
            "no longer says what it masks"
        )
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return None, (True, *options[1:])  # SDPA does not look at the lengths here
    for name, tensor in (("q", q), ("k", k)):
        checks.check_tensor(name, tensor, checks.DTYPES)
        check_rank(name, tensor)
    queries, keys = q.shape[-2], k.shape[-2]
    if bias.seq_len_q != queries or bias.seq_len_kv != keys:
        raise ValueError(
            f"mask must be for {queries} queries and {keys} keys, got {bias.seq_len_q} and {bias.seq_len_kv}"
        )
    Scoring(*options).check()
    causal, scale, left, _, softcap = options
    # The op would place a window from the first key. So its left side joins the mask, which hides the right.
    causal = causal and keys > queries
    options = (causal, scale, None, None, softcap)
    if keys > queries and left is None and (causal or queries == 1):
        return None, options  # it hides no further key
    mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril_(keys - queries)
    return mask if left is None else mask.triu_(keys - queries - left), options
