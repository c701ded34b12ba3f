"""A mixture's expert layer becomes `moe`, and code that only resembles one does not."""

import pytest
import torch
import torch.nn.functional as F

from tests.compile import zoo
from tests.compile.support import compiled, only_rewritten, reasons, reported, rewritten
from tests.fp8.support import relative_error
from tests.models.test_experts import FAMILIES, build

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
EXPERTS, CHOICES, WIDTH = 4, 2, 16


def found(outcomes):
    return sum(count for what, count in rewritten(outcomes).items() if what.startswith("moe"))


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("grouped_mm", torch.bfloat16), ("grouped_mm", torch.float16), ("batched_mm", torch.bfloat16)],
)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_transformers_layers_are_found(family, implementation, dtype):
    model = build(family).to(dtype)
    model.set_experts_implementation(implementation)
    block = model.model.layers[0].mlp
    ours, outcomes = only_rewritten(block, dynamic=family == "mixtral")
    x = torch.randn(2, 5, zoo.WIDTH).to(dtype)
    assert relative_error(ours(x), block(x).double()) < 0.02
    assert rewritten(outcomes)["moe + silu"] == 1


@torch.no_grad()
def test_float32_experts_stay_float32_under_autocast():
    block, x = build("mixtral").model.layers[0].mlp, torch.randn(2, 5, zoo.WIDTH)
    ours, outcomes = only_rewritten(block)
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(x), block(x))
    assert found(outcomes) == 1


@torch.no_grad()
def test_inductor_takes_the_rewritten_layer():
    block, x = build("qwen3_moe").bfloat16().model.layers[0].mlp, torch.randn(2, 5, zoo.WIDTH).bfloat16()
    with reported() as outcomes:
        assert relative_error(compiled(block)(x), block(x).double()) < 0.02
    assert found(outcomes) == 1


def operands():
    shapes = [(6, WIDTH), (EXPERTS, 2 * WIDTH, WIDTH), (EXPERTS, WIDTH, WIDTH), (6, CHOICES)]
    return *[(torch.randn(each) / 2).bfloat16() for each in shapes], torch.arange(6 * CHOICES) * 7 % EXPERTS


def grouped(x, gate_up, down, weights, ids, change):
    ids = ids if change == "any_ids" else ids.clamp(0, EXPERTS - 1)
    in_order, order = ids.sort(descending=True) if change == "descending" else ids.sort()
    counted = in_order.clamp(max=2) if change == "other_groups" else in_order
    ends = counted.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    if change == "ends_overwritten":
        ends[0] = ends[1]
    if change == "order_overwritten":
        order[:2] = order[:2].flip(0)
    rows = x[order % 6 if change == "other_tokens" else order // CHOICES]
    if change == "masked":
        rows = rows.masked_fill((in_order >= EXPERTS - 1)[:, None], 0)
    both = torch._grouped_mm(rows, gate_up.mT, ends)
    gate, up = (both + 1 if change == "bias" else both).chunk(2, -1)
    hidden = F.gelu(up) * gate if change == "swapped" else F.gelu(gate) * up
    rows = torch._grouped_mm(hidden, down.mT, ends)
    shares = weights.flatten() if change == "unsorted_weights" else weights.flatten()[order]
    rows = rows * shares[:, None]
    rows = rows[order] if change == "sorted_twice" else torch.empty_like(rows).index_copy_(0, order, rows)
    result = rows.view(-1, CHOICES, WIDTH).sum(1)
    return result + hidden.mean() if change == "hidden_is_used" else result


NEAR_MISSES = "any_ids descending other_groups other_tokens masked bias swapped unsorted_weights sorted_twice"


@pytest.mark.parametrize(
    "change", [None, "hidden_is_used", "ends_overwritten", "order_overwritten", *NEAR_MISSES.split()]
)
def test_only_the_exact_layer_is_rewritten(change):
    ours, outcomes = only_rewritten(grouped)
    given = operands()
    assert relative_error(ours(*given, change), grouped(*given, change).double()) < 0.02
    assert found(outcomes) == (change is None)
    assert change != "bias" or "not plain gated MLPs" in reasons(outcomes)
    assert change != "any_ids" or "not known to name experts" in reasons(outcomes)


def test_a_negative_index_still_counts_from_the_end():
    def batched(x, gate_up, down, weights, ids):
        gate, up = (gate_up[ids] @ x.repeat_interleave(CHOICES, 0)[..., None]).squeeze(-1).chunk(2, -1)
        rows = (down[ids] @ (F.silu(gate) * up)[..., None]).view(-1, CHOICES, WIDTH)
        return (rows * weights[..., None]).sum(1)

    ours, outcomes = only_rewritten(batched)
    *given, ids = operands()
    assert relative_error(ours(*given, ids - 2), batched(*given, ids - 2).double()) < 0.02
    with pytest.raises(IndexError):
        ours(*given, ids + 1)
    assert found(outcomes) == 1
