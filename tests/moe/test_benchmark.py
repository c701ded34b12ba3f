"""The benchmark's routing and peers, which a run on the CPU would not reach."""

import pytest
import torch

from benchmarks import moe_cases, moe_peers, peers
from fused_vendor.ops.moe import MOE
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.workloads import tensor_maker


def arguments_of(case, device):
    sample, _ = case.make_inputs(tensor_maker(torch.float32, device))
    return sum(bind(MOE, *sample.args), ())


@pytest.mark.parametrize("peer", ["grouped_mm", "batched_mm"])
def test_a_peer_computes_the_same_layer(peer):
    arguments = arguments_of(moe_cases.SMALL_CASES[0], "cpu")
    result = moe_peers.FINDERS[peer](MOE, *arguments)(*arguments)
    torch.testing.assert_close(result, MOE.reference(*arguments))


def test_a_peer_that_would_copy_too_much_is_left_out():
    with pytest.raises(peers.Unavailable, match="16 GiB"):
        moe_peers.FINDERS["batched_mm"](
            MOE, *arguments_of(moe_cases.moe_case("", moe_cases.QWEN3, 512), "meta")
        )


@pytest.mark.parametrize(("skewed", "least", "most"), [(False, 1, 1.5), (True, 8, 16)])
def test_the_busiest_experts_load_over_the_mean(skewed, least, most):
    ids = moe_cases.routing(2048, moe_cases.QWEN3, torch.device("cpu"), skewed=skewed)
    assert (ids.sort().values.diff() > 0).all()
    assert least < ids.flatten().bincount().max() / (ids.numel() / 128) < most
