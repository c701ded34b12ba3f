"""Takes a call from an op to a kernel: dispatch, plans, the choice of a back end, and torch operators."""
