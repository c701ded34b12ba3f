"""The tiled kernel with adapters, on integers, whose sums are exact."""

import pytest
import torch

from fused_vendor.ops.adapted import ADAPTED
from fused_vendor.ops.qkv import QKV_LINEAR, Arguments
from tests.emulator import emulated, launch_count

pytestmark = pytest.mark.compile
ROWS, K = 150, 136


def integers(*shape):
    return torch.randint(-1, 2, shape).bfloat16()


def check(name, config, plain, options, widths, ranks):
    pairs = [
        (integers(ROWS, rank), integers(width, rank)) if rank else (None, None)
        for width, rank in zip(widths, ranks, strict=True)
    ]
    sums = [
        plain[0].float() @ weight.float().T + (0 if narrow is None else narrow.float() @ adapter.float().T)
        for weight, (narrow, adapter) in zip(plain[1:], pairs, strict=False)
    ]
    arguments, before = [*plain, *[each for pair in pairs for each in pair], *options], launch_count()
    with emulated(sm_count=4, schedule=sum(ranks)):
        result = ADAPTED[name].call(*arguments, backend="native", config=config)
    assert launch_count() == before + 1
    return result, sums


@pytest.mark.parametrize(("cluster", "rank"), [("1x1", 8), ("2x2", 72), ("1x2", 64)])
def test_the_adapter_joins_the_sum_before_the_activation(cluster, rank):
    plain = *_, bias, scale, residual = [
        integers(*shape) for shape in ((ROWS, K), (200, K), (200,), (200,), (ROWS, 200))
    ]
    result, (total,) = check("linear", f"pingpong_64x64_c{cluster}", plain, ["relu"], [200], [rank])
    assert torch.equal(result, (residual + scale * (total + bias).relu()).bfloat16())


@pytest.mark.thorough
@pytest.mark.parametrize(("cluster", "ranks"), [("1x1", (72, 8)), ("2x2", (0, 16)), ("2x1", (16, 0))])
def test_gate_and_up_each_have_their_own(cluster, ranks):
    plain = integers(ROWS, K), integers(200, K), integers(200, K), None, None
    result, (gate, up) = check(
        "gated_linear", f"pingpong_64x128_c{cluster}", plain, ["relu"], [200] * 2, ranks
    )
    assert torch.equal(result, (gate.relu() * up).bfloat16())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("cluster", "ranks"),
    [("1x1", (8, 72, 32)), ("2x2", (16, 0, 16)), ("1x2", (0, 8, 72)), ("1x4", (8, 8, 8))],
)
@pytest.mark.parametrize(
    "widths", [(264, 72, 136), (256, 136, 72)], ids=["clusters_straddle", "pairs_do_not"]
)
def test_q_k_and_v_each_have_their_own(cluster, ranks, widths):
    plain = QKV_LINEAR.tensors(Arguments(integers(ROWS, K), *[integers(each, K) for each in widths]))
    options = 0, 0.0, False, None
    results, sums = check("_qkv_linear", f"pingpong_64x128_c{cluster}", plain, options, widths, ranks)
    assert all(torch.equal(result, total.bfloat16()) for result, total in zip(results, sums, strict=True))
