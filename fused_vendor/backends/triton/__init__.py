"""Triton kernels. Triton itself is imported only when one is prepared."""
