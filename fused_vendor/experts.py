"""Importing this makes `experts_implementation="fused_vendor"` work in transformers. See docs/moe.md."""

from fused_vendor.integrations.transformers import experts as _experts

__all__: list[str] = []

_experts.register()
