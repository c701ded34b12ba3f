"""The chain's benchmark runs at tiny sizes."""

import pytest
import torch

from benchmarks import chain
from fused_vendor.core import device
from fused_vendor.core.device import missing_gpu
from fused_vendor.tools import timing
from fused_vendor.tools.workloads import tensor_maker
from tests.emulator import emulated


@pytest.mark.skipif(not missing_gpu(), reason="with a GPU it takes the real cases")
def test_it_prints_a_table_for_each_case(capsys, monkeypatch):
    monkeypatch.setattr(chain, "SCHEDULE", timing.Schedule(samples=1, warmup=0))
    assert chain.main([]) == 0
    output = capsys.readouterr().out
    assert all(f"| {name} on" in output for name in chain.SMALL_CASES)
    assert output.count("| chain ") == len(chain.SMALL_CASES)


def test_a_wrong_way_is_noticed():
    ones = torch.ones(4)
    ways = {chain.APART: lambda: ones, "off": lambda: ones * 1.1, "nan": lambda: ones * torch.nan}
    assert chain.wrong_among(ways) == ["off", "nan"]


@pytest.mark.compile
@pytest.mark.thorough
def test_every_way_runs_on_the_emulator(monkeypatch):
    block, rows = chain.SMALL_CASES["small-head"]
    with emulated(sm_count=4, is_settled=lambda each: len(each) == block.vocabulary):
        monkeypatch.setattr(chain, "facts_of", device.facts_of)
        paths = block.paths(tensor_maker(block.dtype, "cpu"), rows, "auto", False)
        assert "chain_early" in paths and not chain.wrong_among(paths)
