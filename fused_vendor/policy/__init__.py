"""What is faster on each kind of GPU: which of the `backends` to prefer, and which `rewrites` pay.

Where no rule knows, `races` find out. These are separate layers, because the runtime asks the first while the
others judge the patterns' matches, which are built on the runtime. So this file imports none of them.
"""
