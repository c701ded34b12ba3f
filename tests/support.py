"""Where a test runs, and how its result is judged."""

import importlib
import os
import subprocess
import sys
from configparser import ConfigParser
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.device import KNOWN_GPUS, facts_of, missing_gpu
from fused_vendor.core.layouts import broadcast_strides
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy

ROOT = Path(__file__).resolve().parents[1]
GPU = "cuda"
H100 = KNOWN_GPUS["sm_90"]
HALF_DTYPES = (torch.bfloat16, torch.float16)
GEMM_BACKENDS = ("native", "cutlass", "cublaslt", "triton")
ROW_BACKENDS = ("triton", "native")
# Their arguments are not rows of features, so they share other tests than the rest.
SHAPED_OPS = ("attention", "varlen_attention", "paged_attention", "moe", *extras.__all__)


@dataclass(frozen=True)
class Target:
    """A named back end, with the device and dtype to test it on."""

    backend: str
    device: str
    dtype: torch.dtype

    def __str__(self):
        place = "interpreted" if self.device == "cpu" and self.backend == "triton" else self.device
        return f"{self.backend}-{place}-{dtype_name(self.dtype)}"

    def make(self, *shape, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)

    def full(self, shape, value):
        return torch.full(shape, value, device=self.device, dtype=self.dtype)

    def tensor(self, values):
        return torch.tensor(values, device=self.device, dtype=self.dtype)

    def run(self, function, *args, **kwargs):
        result = fv.explain(function, *args, backend=self.backend, **kwargs)
        assert result.backend == self.backend
        return result.output

    def check(self, function, *args, **kwargs):
        """Runs the op, holds it to the accuracy contract, and makes sure that its inputs are unchanged."""
        op = OPS[function.__name__]
        tensors, options = bind(op, *args, **kwargs)
        yardsticks = accuracy.yardsticks(op.reference, (*tensors, *options))
        inputs = [t for t in tensors if t is not None and t is not kwargs.get("out")]
        before = [t.clone() for t in inputs]
        output = self.run(function, *args, **kwargs)
        for yardstick, result in zip(yardsticks, accuracy.as_tuple(output), strict=True):
            assert (violation := yardstick.violation(result)) is None, violation
        if "out" not in kwargs:
            assert_same_strides(output, op.reference(*tensors, *options))
        torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
        return output

    def check_or_decline(self, reasons, function, *args, **kwargs):
        """As `check`, unless `reasons` gives the code with which this back end must refuse the call."""
        if self.backend not in reasons:
            return self.check(function, *args, **kwargs)
        with pytest.raises(fv.BackendError) as caught:
            self.run(function, *args, **kwargs)
        assert caught.value.reason == reasons[self.backend]
        return None

    def configs(self, function, *args, **kwargs):
        op = OPS[function.__name__]
        tensors, options = bind(op, *args, **kwargs)
        problem = op.describe(facts_of(tensors[0].device), tensors, options)
        return op.implementation(self.backend).configs(problem)

    def with_dtype(self, dtype):
        return replace(self, dtype=dtype)


def assert_same_strides(results, expected):
    """torch.compile takes the strides from the reference."""
    for result, other in zip(*map(accuracy.as_tuple, (results, expected)), strict=True):
        strides = [broadcast_strides(each, each.shape) for each in (result, other)]
        assert strides[0] == strides[1] or result.numel() == 0


def targets(backends, dtypes=DTYPES, *, interpreted=True, without_fp32=(), opencl=False):
    """Each back end on the GPU and, where there is none, Triton in its interpreter.

    OpenCL takes tensors on the CPU. It joins if it is listed or with `opencl`. Both lack bf16, and get fp16
    instead. `interpreted=False` leaves both out, for a test that needs a GPU's speed.
    """
    found = [
        Target(backend, GPU, dtype)
        for backend in backends
        if backend != "opencl"
        for dtype in dtypes
        if dtype != torch.float32 or backend not in without_fp32
    ]
    params = [pytest.param(target, id=str(target), marks=pytest.mark.gpu) for target in found]
    on_cpu = dict.fromkeys(torch.float16 if dtype == torch.bfloat16 else dtype for dtype in dtypes)
    if interpreted and "triton" in backends and missing_gpu():
        params += [pytest.param(t := Target("triton", "cpu", dtype), id=str(t)) for dtype in on_cpu]
    if interpreted and (opencl or "opencl" in backends):
        found = [Target("opencl", "cpu", dtype) for dtype in on_cpu]
        params += [pytest.param(target, id=str(target), marks=pytest.mark.opencl) for target in found]
    return params


def thorough(*values):
    return [pytest.param(value, marks=pytest.mark.thorough) for value in values]


def on_gemm_targets(dtypes=(torch.bfloat16,), backends=GEMM_BACKENDS, **options):
    chosen = targets(backends, dtypes, without_fp32=("native", "cutlass"), **options)
    return pytest.mark.parametrize("target", chosen)


def on_row_targets(dtypes=DTYPES, backends=ROW_BACKENDS, **options):
    return pytest.mark.parametrize("target", targets(backends, dtypes, **options))


def on_triton(dtypes=(torch.bfloat16,), **options):
    return pytest.mark.parametrize("target", targets(["triton"], dtypes, **options))


def on_our_kernels(dtypes=(torch.bfloat16,), **options):
    return on_gemm_targets(dtypes, ("native", "triton"), **options)


def with_tensors(sample, change):
    """The sample's arguments and keywords, with `change` applied to each tensor."""
    return tree_map_only(torch.Tensor, change, (sample.args, sample.kwargs))


def sample_names(op):
    return [sample.name for sample in op.samples(lambda *shape, scale=1.0: torch.zeros(shape))]


def sample_of(op, name, make):
    return next(sample for sample in op.samples(make) if sample.name == name)


def shifted(tensor, elements):
    """An equal tensor that starts this far into its buffer."""
    buffer = tensor.new_empty(tensor.numel() + elements)
    return buffer[elements:].view(tensor.shape).copy_(tensor)


def _padded(tensor, extra):
    return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + extra)[..., : tensor.shape[-1]].copy_(
        tensor
    )


# Each gives a tensor of the same shape with other strides.
RESTRIDES = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: _padded(t, 16),
    "odd_rows": lambda t: _padded(t, 3),
    "stepped": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda t: t[:1].expand(t.shape),
    "shifted": lambda t: shifted(t, 1),
}


def all_values(dtype, device):
    """Every finite value of a 16-bit dtype, and NaN."""
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    return values.masked_fill(values.isinf(), 0)


def assert_within_one_ulp(result, exact):
    assert torch.equal(result.isnan(), exact.isnan())
    excess = (result.double() - exact).abs() - accuracy.ulp(exact, result.dtype).clamp(min=5e-5)
    worst = excess.nan_to_num(0, torch.inf).argmax()
    assert excess.flatten()[worst].nan_to_num(0) <= 0, (result.flatten()[worst], exact.flatten()[worst])


def pretrained(kind, name, **settings):
    """CI sets the variable, so that there a failed download fails the test."""
    try:
        return kind.from_pretrained(name, **settings)
    except OSError:
        if os.environ.get("REQUIRE_DOWNLOADS"):
            raise
        pytest.skip("Hugging Face cannot be reached")


def path_as_installed(folder):
    """A PYTHONPATH that has the project's entry points. A checkout gets the metadata that pip writes."""
    if (ROOT / "fused_vendor").exists():
        toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
        groups = ConfigParser()
        groups.read_dict(toml.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"])
        (metadata := folder / "fused_vendor-0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: fused-vendor\nVersion: 0\n")
        with (metadata / "entry_points.txt").open("w") as file:
            groups.write(file)
    return os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


def run_python(*arguments, check=True, cwd=ROOT, **environment):
    """A variable set to None is removed."""
    env = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
