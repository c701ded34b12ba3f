"""Times OpenCL kernels apart from the copies to their device and back."""
