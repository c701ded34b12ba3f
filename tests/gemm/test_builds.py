"""Which native kernels get built, and what runs in place of one that is not."""

from dataclasses import replace

import pytest
import torch

from fused_vendor.backends.native.gemm_configs import CLUSTERS, TILES
from fused_vendor.cli.build import specs_for
from fused_vendor.runtime.selection import choose_named
from fused_vendor.tools.workloads import GemmWorkload
from tests.support import H100

PLAIN = GemmWorkload(4096, 4096, 4096)
FORMS = [
    replace(PLAIN, n=n, transposed_weight=is_transposed, **form)
    for form in ({}, {"gated": True}, {"fp32_residual": True}, {"output_scale": True})
    for n, is_transposed in ((4096, False), (4096, True), (4095, False))
]
each_form = pytest.mark.parametrize("workload", FORMS, ids=lambda each: f"{each.n} {each.epilogue}")


def pinned(workload, name, monkeypatch):
    monkeypatch.setattr("fused_vendor.build.missing_tool", lambda *_: None)
    return choose_named(workload.op, workload.problem(torch.bfloat16, H100), "native", name).config


@each_form
def test_the_default_build_holds_every_kernel_that_a_call_can_take(workload):
    built = set(specs_for("native", torch.bfloat16, H100, []))
    native, problem = workload.op.implementation("native"), workload.problem(torch.bfloat16, H100)
    assert {spec for config in native.configs(problem) for spec in native.builds(problem, config)} <= built
    assert len(built) <= 120  # two dtypes of these are most of the 15 minutes that `build` may take


@pytest.mark.parametrize(
    ("workload", "name", "expected"),
    [
        (PLAIN, "pingpong_128x192_c1x2", "pingpong_128x192_c1x2"),
        (PLAIN, "pingpong_128x176_c2x1", "pingpong_128x192_c2x1"),
        (PLAIN, "pingpong_192x96_c1x2", "pingpong_192x128_c1x2"),
        (PLAIN, "cooperative_256x160_c1x2", "cooperative_256x128_c1x2"),
        (replace(PLAIN, n=4095), "pingpong_128x208_c2x1", "pingpong_128x192_c2x1"),
        (replace(PLAIN, gated=True), "pingpong_64x64_c2x1", "pingpong_64x96_c2x1"),
    ],
)
def test_a_pinned_tile_that_is_not_built_gets_the_nearest(workload, name, expected, monkeypatch):
    assert pinned(workload, name, monkeypatch) == expected


@each_form
def test_every_tile_has_a_successor_with_its_cluster(workload, monkeypatch):
    for tile in TILES:
        for cluster in CLUSTERS:
            assert pinned(workload, f"{tile}_c{cluster}", monkeypatch).endswith(f"_c{cluster}")


def test_a_tile_that_never_existed_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="got 'pingpong_128x100_c2x1'"):
        pinned(PLAIN, "pingpong_128x100_c2x1", monkeypatch)
