"""Mistakes in calls to attention and the extras raise before any launch, and name the argument."""

import re

import pytest
import torch

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools.workloads import tensor_maker
from tests.support import SHAPED_OPS, with_tensors

z = torch.zeros
MAP, IDS, PLANE = z(2, 3, 8, 8), z(2, 1, dtype=torch.long), z(2, 1, 8, 8)
Q = z(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("op", "name"),
    [pytest.param(OPS[op], name, id=f"{op}-{name}") for op in SHAPED_OPS for name in OPS[op].tensor_names],
)
def test_a_wrong_type_dtype_device_or_rank(op, name):
    position = op.tensor_names.index(name)
    sample, tensor = next(
        (sample, tensor)
        for sample in op.samples(tensor_maker(torch.float32, "cpu"))
        if (tensor := bind(op, *sample.args, **sample.kwargs)[0][position]) is not None
    )
    mistakes = [("text", TypeError), (tensor.double(), TypeError), (tensor.to_sparse(), TypeError)]
    if position > 0:
        mistakes.append((tensor.to("meta"), ValueError))
    if op.name in ("attention", "batch_norm") and name in ("q", "k", "v", "input"):
        mistakes.append((tensor.flatten(), ValueError))
    elif op.name != "matmul" and not (op.name in ("einsum", "moe") and position == 0):
        mistakes.append((tensor[(None,) * 4], ValueError))
    for wrong, error in mistakes:
        args, kwargs = with_tensors(sample, lambda t, wrong=wrong: wrong if t is tensor else t)
        with pytest.raises(error, match=f"^{name} must"):
            op.function(*args, **kwargs)


MISTAKES = {
    "k must have shape [2, 4, 5, 8]": lambda: fv.attention(Q, Q[..., :7], Q),
    "k must have a number of heads that divides 4": lambda: fv.attention(Q, Q[:, :3], Q[:, :3]),
    "v must have shape [2, 4, 5, 8]": lambda: fv.attention(Q, Q, Q[:, :, :4]),
    "k must broadcast with q's shape [2, 4, 5, 8]": lambda: fv.attention(Q, *z(2, 3, 4, 5, 8)),
    "k must broadcast with q's shape [4, 5, 8]": lambda: fv.attention(Q[0], *z(2, 2, 5, 8)),
    "v must broadcast with k's shape [2, 4, 5, 8]": lambda: fv.attention(Q, Q, Q[:, :2]),
    "mask must broadcast to shape [2, 4, 5, 5]": lambda: fv.attention(Q, Q, Q, z(2, 5)),
    "causal must be True or False": lambda: fv.attention(Q, Q, Q, causal="yes"),
    "scale must be finite": lambda: fv.attention(Q, Q, Q, scale=float("nan")),
    "other must have a shape that fits [2, 3]": lambda: extras.matmul(z(2, 3), z(1, 4)),
    "other must have a shape that fits [2, 3, 4]": lambda: extras.matmul(z(2, 3, 4), z(3, 4, 5)),
    "input must have at least one dimension": lambda: extras.matmul(z(()), z(3)),
    "mat2 must have shape [2, 4, 5]": lambda: extras.bmm(z(2, 3, 4), z(1, 4, 5)),
    "equation must have two operands": lambda: extras.einsum("ij->ji", z(2, 2), z(2, 2)),
    "input must list one or two operands": lambda: extras.einsum("i,i,i", [z(2)] * 3),
    "other must be a tensor, got NoneType": lambda: extras.einsum("i,i", z(2)),
    "equation must be a string": lambda: extras.einsum(z(2), z(2), z(2)),
    "equation must end in distinct labels": lambda: extras.einsum("i,j->ik", z(2), z(2)),
    "input must have the dimensions 'ij'": lambda: extras.einsum("ij,j", z(2), z(2)),
    "input must have one size for 'i'": lambda: extras.einsum("ii,j", z(2, 3), z(2)),
    "other must have a shape that fits [2]": lambda: extras.einsum("i,i", z(2), z(3)),
    "weight must have shape [4, 3, 3, 3]": lambda: extras.conv2d(MAP, z(4, 2, 3, 3)),
    "groups must divide 3 channels": lambda: extras.conv2d(MAP, z(4, 1, 3, 3), groups=2),
    "input must have room for weight": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), dilation=4),
    "stride must be at least 1": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), stride=0),
    "stride must be an integer": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), stride=1.0),
    "stride must be 1 when padding is 'same'": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), None, 2, "same"),
    "padding must be one integer or 2": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), padding=(1, 1, 1)),
    "padding must be one of": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), padding="full"),
    "output_scale must broadcast to shape [2, 4, 6, 6]": lambda: extras.conv2d(
        MAP, z(4, 3, 3, 3), output_scale=z(4)
    ),
    "activation must be one of": lambda: extras.conv2d(MAP, z(4, 3, 3, 3), activation="tanh"),
    "running_mean must be given": lambda: extras.batch_norm(MAP, None, None),
    "running_var must be given": lambda: extras.batch_norm(MAP, z(3), None, training=True),
    "input must have two values for each channel": lambda: extras.batch_norm(
        z(1, 3), None, None, training=True
    ),
    "momentum must be a number": lambda: extras.batch_norm(MAP, z(3), z(3), momentum=None),
    "padding must be at most half": lambda: extras.max_pool2d(MAP, 3, padding=2),
    "input must have a channel and room": lambda: extras.avg_pool2d(MAP, 9),
    "divisor_override must not be 0": lambda: extras.avg_pool2d(MAP, 2, divisor_override=0),
    "return_indices must be False": lambda: extras.max_pool2d(MAP, 2, return_indices=True),
    "w_hh must have shape [16, 4]": lambda: extras.lstm_cell(z(2, 8), (z(2, 4), z(2, 4)), z(16, 8), z(4, 4)),
    "hx must be a pair": lambda: extras.lstm_cell(z(2, 8), z(2, 4), z(16, 8), z(16, 4)),
    "nonlinearity must be one of": lambda: extras.rnn_cell(z(8), z(4), z(4, 8), z(4, 4), nonlinearity="gelu"),
    "tile_size must divide": lambda: extras.tile_pack(MAP, IDS, 3),
    "ids must have shape [2, 1]": lambda: extras.tile_pack(MAP, IDS[:1], 4),
    "tiles must have shape [2, 1, 3, 4, 4]": lambda: extras.tile_unpack(MAP, z(2, 1, 3, 2, 4), IDS),
    "levels must have shape [2, 1]": lambda: extras.tile_unpack(MAP, z(2, 1, 3, 4, 4), IDS, IDS.T),
    "c must be finite": lambda: extras.pack_op_unpack(MAP, IDS, 4, c=float("inf")),
    "a must broadcast to shape [3]": lambda: extras.pack_op_unpack(MAP, IDS, 4, z(8)),
    "boundary must broadcast to shape [2, 1, 8, 8]": lambda: extras.fusion_gate(MAP, MAP, MAP, PLANE),
    "validate must be True or False": lambda: extras.gather_gate_scatter(
        MAP, MAP, PLANE, PLANE, IDS, 4, validate=0
    ),
    "direction must be one of": lambda: extras.ssm_scan(MAP[0], 0.5, direction="up"),
    "direction must be 'both'": lambda: extras.ssm_scan(MAP[0], 0.5, gate=0.5),
    "gate must be given if and only if": lambda: extras.ssm_scan(MAP[0], 0.5, direction="both", merge="gate"),
    "initial_state must have shape [2, 3, 8]": lambda: extras.ssm_scan(
        MAP[0], 0.5, direction="both", initial_state=z(3, 8)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(message)}"):
        MISTAKES[message]()
