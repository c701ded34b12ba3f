"""Collects timings, and fits, scores and validates the native GEMM's cost model. See docs/tuning.md."""
