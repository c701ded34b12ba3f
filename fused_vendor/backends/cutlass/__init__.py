"""Kernels assembled from CUTLASS, with an epilogue visitor tree."""

from fused_vendor.backends.backend import Backend


class Cutlass(Backend):
    name = "cutlass"
    build_needs = ("cutlass",)
    is_optional = True
