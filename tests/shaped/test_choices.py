"""What `auto` takes on an H100, where one path is clearly the faster."""

import pytest
import torch

from fused_vendor.core.op import OPS, Sample
from fused_vendor.ops import qkv_pages  # noqa: F401 (importing it registers the vLLM plugin's ops)
from fused_vendor.policy.backends import RULES, preferred
from fused_vendor.runtime.torch_ops import DEFINED
from fused_vendor.tools.coverage import HARDWARE
from fused_vendor.tools.workloads import problem_of, tensor_maker
from tests.support import H100

make = tensor_maker(torch.bfloat16, "meta")


def conv(batch, channels, size, memory_format=torch.channels_last):
    x, weight = make(batch, channels, size, size), make(channels, channels, 3, 3)
    x, weight = (each.contiguous(memory_format=memory_format) for each in (x, weight))
    return "conv2d", Sample("", (x, weight, make(channels)), {"padding": 1, "activation": "relu"})


def rnn(batch, width):
    return "rnn_cell", Sample("", (*make(2, batch, width), *make(2, width, width)))


def attention(batch, queries, keys, mask=None):
    return "attention", Sample("", (make(batch, 32, queries, 128), *make(2, batch, 32, keys, 128), mask))


CALLS = {
    "conv_with_a_short_sum": (conv(64, 64, 56), "triton"),
    "conv_with_a_long_sum": (conv(2, 1280, 16), "torch"),
    "conv_that_torch_transposes": (conv(2, 1280, 16, torch.contiguous_format), "triton"),
    "conv_with_few_outputs": (conv(1, 256, 14), "triton"),
    "image_patches": (
        ("conv2d", Sample("", (make(64, 3, 224, 224), make(768, 3, 16, 16), None, 16))),
        "triton",
    ),
    "long_window": (("conv1d", Sample("", (make(1, 1, 20000), make(64, 1, 16384), make(64), 256))), "torch"),
    "small_cell": (rnn(512, 1024), "triton"),
    "large_cell": (rnn(256, 4096), "torch"),
    "short_attention": (attention(1, 128, 128), "native"),
    "long_attention": (attention(1, 1024, 1024), "native"),
    "fp32_attention": (("attention", Sample("", (*make(3, 1, 32, 1024, 128).float(),))), "triton"),
    "few_queries": (attention(1, 16, 8192), "native"),
    "masked_decode": (attention(1, 1, 4096, make(4096) > 0), "native"),
    "additive_mask": (attention(1, 1024, 1024, make(1024)), "triton"),
}


@pytest.mark.parametrize(("call", "backend"), CALLS.values(), ids=CALLS)
def test_the_choice(call, backend):
    op = OPS[call[0]]
    problem = problem_of(op, call[1], H100)
    able = [each for each in preferred(op, problem) if not op.implementation(each).decline(problem)]
    assert (*able, "torch")[0] == backend


def test_every_rule_is_for_an_op():
    assert RULES.keys() <= DEFINED.keys()


def test_more_sms_do_not_favour_our_side_of_an_estimate():
    name, sample = conv(64, 64, 56)
    bare = Sample("", sample.args[:2], {"padding": 1})
    ranks = [preferred(OPS[name], problem_of(OPS[name], bare, HARDWARE[gpu])) for gpu in ("sm_90", "sm_100")]
    assert ranks == [(), ()]


@pytest.mark.parametrize("gpu", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_default_config_fits_other_gpus(gpu, dtype):
    for (name, sample), _ in CALLS.values():
        operands = [
            each.to(dtype) if getattr(each, "dtype", None) == torch.bfloat16 else each for each in sample.args
        ]
        op = OPS[name]
        problem = problem_of(op, Sample("", tuple(operands), sample.kwargs), HARDWARE[gpu])
        triton = op.implementation("triton")
        assert triton.accepts(problem, triton.default_config(problem))
