"""The map that links ops, back ends, kernels, tests and measured speed. See docs/development.md."""
