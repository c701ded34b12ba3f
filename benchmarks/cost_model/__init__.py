"""Collects timings for the native GEMM's cost model, and fits and scores it. See docs/cost-model.md."""
