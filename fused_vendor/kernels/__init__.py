"""Five fixed-function entry points, one per module. Each returns a KernelRunResult."""
