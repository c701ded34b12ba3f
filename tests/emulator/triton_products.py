"""Prints the PTX of (q @ k.T) @ v for each case in the argument, as JSON.

Triton lays out the operands with no help from this project, so its kernels check the emulator's layouts.
This runs in a process of its own, since the tests' Triton is in its interpreter.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def load(data, ROWS: tl.constexpr, COLS: tl.constexpr, BY_COLUMNS: tl.constexpr):
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    return tl.load(data + (rows + cols * ROWS if BY_COLUMNS else rows * COLS + cols))


@triton.jit
def products(q, k, v, out, KEYS: tl.constexpr, WIDTH: tl.constexpr, BY_COLUMNS: tl.constexpr):
    logits = tl.dot(load(q, 64, WIDTH, BY_COLUMNS), tl.trans(load(k, KEYS, WIDTH, BY_COLUMNS)))
    result = tl.dot(logits.to(tl.bfloat16), load(v, KEYS, WIDTH, BY_COLUMNS))
    tl.store(out + tl.arange(0, 64)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], result)


def compiled(capability, keys, width, by_columns):
    constants = {"KEYS": keys, "WIDTH": width, "BY_COLUMNS": by_columns}
    signature = dict.fromkeys("qkv", "*bf16") | {"out": "*fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    source = triton.compiler.ASTSource(products, signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32))
    return kernel.asm["ptx"], kernel.metadata.shared


if __name__ == "__main__":
    print(json.dumps([compiled(*case) for case in json.loads(sys.argv[1])]))
