"""An activation that is named in ACTIVATIONS, but has no branch in one language, is an error there."""

import traceback

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.opencl import driver
from fused_vendor.backends.triton import gradients
from fused_vendor.build import recipe
from fused_vendor.core.activations import ACTIVATIONS, activate
from tests.support import on_triton

ONE_MORE = (*ACTIVATIONS, "forgotten")


def whole_error(function, *args, **kwargs):
    """Triton wraps an error once for each function that it passes through."""
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return "".join(traceback.format_exception(caught.value))


def test_in_torch():
    with pytest.raises(NotImplementedError, match="'forgotten' has no branch"):
        activate(torch.ones(1), "forgotten")


@on_triton()
def test_in_triton(target, monkeypatch, cold_plans):
    monkeypatch.setattr("fused_vendor.core.checks.ACTIVATIONS", ONE_MORE)
    error = whole_error(target.run, fv.bias_act, target.make(2, 16), activation="forgotten")
    assert "no branch in activate" in error


@on_triton()
def test_in_tritons_derivative(target):
    x = target.make(2, 16)
    assert "no branch in through_activation" in whole_error(gradients.bias_act, x, x, None, "forgotten")


@pytest.mark.opencl
def test_in_opencl(monkeypatch, cold_plans):
    monkeypatch.setattr(driver, "ACTIVATIONS", ONE_MORE)
    monkeypatch.setattr(driver.device(), "_kernels", {})
    assert "no_branch_in_activate" in whole_error(
        fv.bias_act, torch.ones(2, 16), activation="relu", backend="opencl"
    )


@pytest.mark.compile
def test_in_cpp(tmp_path, monkeypatch):
    (tmp_path / "forgotten.cu").write_text((recipe.SOURCE_ROOT / "common/activations.cuh").read_text())
    monkeypatch.setattr(recipe, "SOURCE_ROOT", tmp_path)
    monkeypatch.setenv("FUSED_VENDOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(recipe, "ACTIVATIONS", ONE_MORE)
    with pytest.raises(build.BuildError, match="no branch in activate_all"):
        build.ensure([build.BuildSpec("forgotten", "forgotten.cu", "sm_80")])
