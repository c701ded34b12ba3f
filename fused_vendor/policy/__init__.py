"""What is faster on each kind of GPU: which of the `backends` to prefer, and which `rewrites` pay.

The two are separate layers, because the runtime asks the first while the second judges the patterns' matches,
which are built on the runtime. So this file imports neither.
"""
