"""Kernels of a few lines of PTX."""

import torch

from tests.emulator import run_ptx

# `mine` points to the thread's own word of the tensor. `x` is loaded from there, and stored back at the end.
FRAME = """
.extern .shared .align 1024 .b8 memory[];
.entry snippet(.param .u64 tensor) .reqnctapercluster CLUSTER .maxntid THREADS {
  .reg .b32 x, y, z, thread, warp, block, base, r<8>; .reg .b64 data, mine; .reg .pred p, first;
  ld.param.u64 data, [tensor]; mov.u32 base, memory; mov.u32 block, %ctaid.x;
  mov.u32 thread, %tid.x; shr.u32 warp, thread, 5; setp.eq.u32 first, thread, 0;
  mad.lo.u32 y, block, THREADS, thread; mad.wide.u32 mine, y, 4, data; ld.global.u32 x, [mine];
  BODY
  st.global.u32 [mine], x;
}
"""


def run(body, words=None, *, threads=32, blocks=1, cluster=1, **options):
    """Returns each thread's last `x`. Each block has 8 KiB of shared memory, at `base`."""
    words = torch.arange(threads * blocks, dtype=torch.int32) if words is None else words.clone()
    ptx = FRAME.replace("CLUSTER", str(cluster)).replace("THREADS", str(threads)).replace("BODY", body)
    run_ptx(ptx, words, blocks=len(words) // threads, threads=threads, shared_bytes=8192, **options)
    return words
