"""Ops beyond transformers. The core never imports this package. See docs/extras.md."""

from fused_vendor.extras.cells import lstm_cell, rnn_cell
from fused_vendor.extras.contraction import bmm, einsum, matmul
from fused_vendor.extras.convolution import conv1d, conv2d, conv3d
from fused_vendor.extras.gating import fusion_gate, gather_gate_scatter
from fused_vendor.extras.normalisation import batch_norm
from fused_vendor.extras.pooling import avg_pool2d, max_pool2d
from fused_vendor.extras.scan import ssm_scan
from fused_vendor.extras.tiles import pack_op_unpack, tile_pack, tile_unpack

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "bmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "einsum",
    "fusion_gate",
    "gather_gate_scatter",
    "lstm_cell",
    "matmul",
    "max_pool2d",
    "pack_op_unpack",
    "rnn_cell",
    "ssm_scan",
    "tile_pack",
    "tile_unpack",
]
