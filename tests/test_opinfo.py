"""The inputs with which torch tests its own functions, run through our twins of those functions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.checks import DTYPES, dtype_name
from fused_vendor.core.device import missing_gpu
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.support import GPU, run_python

INTERPRETED_SAMPLES = 8
# Each may compile a kernel of its own, and batch_norm three.
COMPILED_SAMPLES = 6

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def ours(function, *args, **kwargs):
    return function, args, kwargs


# These turn a call of torch's function into ours. They give None if it uses an argument that we do not have.


def activation(name, x, approximate="none"):
    return ours(fv.bias_act, x, activation="gelu_tanh" if approximate == "tanh" else name)


def norm(function, x, normalized_shape, *parameters, **options):
    return ours(function, x, *parameters, **options) if len(normalized_shape) == 1 else None


def softmax(function, x, dim):
    return ours(function, x) if dim in (-1, max(0, x.dim() - 1)) else None


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    return None if dropout_p else ours(fv.attention, q, k, v, attn_mask, causal=is_causal, scale=scale)


def einsum(operands, equation):
    return ours(extras.einsum, equation, operands) if len(operands) <= 2 else None


def max_pool(*args, **kwargs):
    return None if kwargs.get("return_indices") else ours(extras.max_pool2d, *args, **kwargs)


# These are torch's functions, where they need help to take a sample or to give what we give.


def torch_rms_norm(x, normalized_shape, weight=None, eps=None):
    """The default eps depends on the dtype, and must not change when the inputs are widened."""
    return F.rms_norm(x, normalized_shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def torch_batch_norm(x, mean, var, *args, **kwargs):
    statistics = [] if mean is None else [mean.clone(), var.clone()]
    return F.batch_norm(x, *(statistics or (None, None)), *args, **kwargs), *statistics


def torch_cell(kind, x, state, *parameters, **options):
    cell = kind(x.shape[-1], parameters[1].shape[1], bias=len(parameters) > 2, **options)
    return torch.func.functional_call(cell, dict(zip(cell.state_dict(), parameters, strict=True)), (x, state))


class Twin(NamedTuple):
    in_torch: Callable
    translate: Callable
    fewest: int  # samples that must run


TWINS = {
    "linear": Twin(F.linear, partial(ours, fv.linear), 18),
    "gelu": Twin(F.gelu, partial(activation, "gelu"), 8),
    "silu": Twin(F.silu, partial(activation, "silu"), 3),
    "relu": Twin(F.relu, partial(activation, "relu"), 4),
    "layer_norm": Twin(F.layer_norm, partial(norm, fv.layer_norm), 4),
    "rms_norm": Twin(torch_rms_norm, partial(norm, fv.rms_norm, eps=None), 4),
    "softmax": Twin(torch.softmax, partial(softmax, fv.masked_softmax), 6),
    "log_softmax": Twin(torch.log_softmax, partial(softmax, fv.log_softmax), 6),
    "scaled_dot_product_attention": Twin(F.scaled_dot_product_attention, attention, 12),
    "matmul": Twin(torch.matmul, partial(ours, extras.matmul), 15),
    "bmm": Twin(torch.bmm, partial(ours, extras.bmm), 1),
    "einsum": Twin(lambda operands, equation: torch.einsum(equation, operands), einsum, 11),
    "conv1d": Twin(F.conv1d, partial(ours, extras.conv1d), 10),
    "conv2d": Twin(F.conv2d, partial(ours, extras.conv2d), 30),
    "conv3d": Twin(F.conv3d, partial(ours, extras.conv3d), 20),
    "batch_norm": Twin(torch_batch_norm, partial(ours, extras.batch_norm), 12),
    "max_pool2d": Twin(F.max_pool2d, max_pool, 500),
    "avg_pool2d": Twin(F.avg_pool2d, partial(ours, extras.avg_pool2d), 7),
    "RNNCell": Twin(partial(torch_cell, torch.nn.RNNCell), partial(ours, extras.rnn_cell), 3),
    "LSTMCell": Twin(partial(torch_cell, torch.nn.LSTMCell), partial(ours, extras.lstm_cell), 2),
}
every_twin = pytest.mark.parametrize("name", TWINS)


@pytest.fixture(scope="session")
def all_samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    run_python("-m", "tests.opinfo_samples", path, *TWINS)
    return torch.load(path)


@pytest.fixture
def samples(all_samples, name):
    twin = TWINS[name]
    kept = [(args, kwargs) for args, kwargs in all_samples[name] if twin.translate(*args, **kwargs)]
    assert len(kept) >= twin.fewest
    return kept


def spread(samples, count):
    """At most that many, evenly spaced from the first to the last."""
    return [samples[i] for i in sorted({i * (len(samples) - 1) // (count - 1) for i in range(count)})]


def moved(sample, device, dtype):
    return tree_map_only(
        torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), sample
    )


def check(name, sample, backend, device, dtype):
    twin, sample = TWINS[name], moved(sample, device, dtype)
    function, args, kwargs = twin.translate(*sample[0], **sample[1])
    wide_args, wide_kwargs = moved(sample, device, torch.float64)
    exact = accuracy.as_tuple(twin.in_torch(*wide_args, **wide_kwargs))
    result = fv.explain(function, *args, backend=backend, **kwargs)
    assert result.backend == backend

    # The guarantee is in terms of the reference's error, so the reference must be torch's function too.
    op = OPS[function.__name__]
    arguments = sum(bind(op, *args, **kwargs), ())
    wide = accuracy.as_tuple(accuracy.in_fp64(op.reference, arguments))
    torch.testing.assert_close(wide[: len(exact)], exact)
    eager = accuracy.as_tuple(op.reference(*arguments))
    for *yardstick, got in zip(exact, eager, accuracy.as_tuple(result.output), strict=False):
        violation = accuracy.Yardstick(*yardstick, dtype).violation(got)
        assert violation is None, (violation, tree_map_only(torch.Tensor, torch.Tensor.size, sample))


@every_twin
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_on_the_torch_back_end(name, samples, dtype):
    for sample in samples:
        check(name, sample, "torch", "cpu", dtype)


@every_twin
@pytest.mark.skipif(not missing_gpu(), reason="Triton compiles where there is a GPU")
def test_in_tritons_interpreter(name, samples):
    for i, sample in enumerate(spread(samples, INTERPRETED_SAMPLES)):
        check(name, sample, "triton", "cpu", (torch.float16, torch.float32)[i % 2])


@every_twin
@pytest.mark.gpu
def test_on_triton(name, samples):
    for i, sample in enumerate(spread(samples, COMPILED_SAMPLES)):
        check(name, sample, "triton", GPU, DTYPES[i % len(DTYPES)])
