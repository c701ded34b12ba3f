"""Collects timings, fits the native GEMM's cost model to them, and validates it. See docs/tuning.md."""
