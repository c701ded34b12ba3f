"""What the fuzzer cannot learn from the samples of packed attention: how its integers belong together."""

from dataclasses import replace

import torch

# By how much each one's first size exceeds the number of sequences.
EXCESS = {"cu_seqlens_q": 1, "cu_seqlens_k": 1, "seqlens_k": 0, "block_table": 0}


def with_sequences(arguments, count):
    return arguments | {
        name: replace(each, shape=(count + EXCESS[name], *each.shape[1:]))
        for name, each in arguments.items()
        if name in EXCESS
    }


def draw_integers(name, arguments, rng):
    """Mostly within range. Offsets rise, since a row that two sequences claim may go to either."""
    tensor, keys = arguments[name], arguments.get("k", arguments.get("k_cache"))
    if name == "seqlens_k":
        limit = arguments["block_table"].shape[1] * keys.shape[1]
    else:
        limit = len(arguments["q"] if name == "cu_seqlens_q" else keys)
    odd = [0, limit, limit, -1, limit + 1, -(2**31), 2**31 - 1]
    values = [
        rng.choice(odd) if rng.random() < 0.15 else rng.randint(0, limit) for _ in range(tensor.numel())
    ]
    if name.startswith("cu_"):
        values.sort()
        if rng.random() < 0.7:
            values[0], values[-1] = min(values[0], 0), max(values[-1], limit)
    return torch.tensor(values, dtype=tensor.dtype, device=tensor.device).view(tensor.shape)
