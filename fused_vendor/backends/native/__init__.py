"""Our own CUDA kernels, for Hopper."""

from fused_vendor.backends.backend import Backend
from fused_vendor.backends.native.realign import COPY_SPEC


class Native(Backend):
    name = "native"
    capabilities = "9.0"
    builds_every_config = True
    helper_builds = (COPY_SPEC,)

    def has_capability(self, capability: tuple[int, int]) -> bool:
        return capability == (9, 0)
