"""A differential fuzzer: random calls of every registered op, checked against float64.

It knows no op by name. See docs/development.md for how to run it.
"""
