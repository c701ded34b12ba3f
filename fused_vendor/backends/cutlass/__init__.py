"""Kernels assembled from CUTLASS, with an epilogue visitor tree."""
