"""Our binding to cuBLASLt."""

from fused_vendor.backends.backend import Backend


class CublasLt(Backend):
    name = "cublaslt"
    build_needs = ("cublaslt",)
