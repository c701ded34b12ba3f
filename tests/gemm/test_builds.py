"""Which native kernels get built."""

from dataclasses import replace

import pytest
import torch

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


def test_a_pinned_tile_is_taken(monkeypatch):
    assert pinned(PLAIN, "pingpong_128x192_c1x2", monkeypatch) == "pingpong_128x192_c1x2"


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (PLAIN, "pingpong_128x176_c2x1"),
        (replace(PLAIN, n=4095), "pingpong_128x208_c2x1"),
        (replace(PLAIN, gated=True), "pingpong_64x64_c2x1"),
        (replace(PLAIN, scheme="row"), "pingpong_128x192_c2x1"),
    ],
)
def test_a_tile_that_is_not_built_for_the_call_is_refused_with_some_that_are(workload, name, monkeypatch):
    with pytest.raises(ValueError, match=rf"config must be one that native has .*\(pingpong_.*got '{name}'"):
        pinned(workload, name, monkeypatch)
