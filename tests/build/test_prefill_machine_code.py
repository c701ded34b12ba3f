"""The prefill kernel keeps its products running under the softmax, and leaves their registers alone."""

import re

import pytest
import torch

from fused_vendor import build
from fused_vendor.backends.native.attention_prefill import TILES
from tests.build.machine_code import clashes, kernels_of, parsed

pytestmark = pytest.mark.compile
# Those that come nearest to a thread's limit of registers. A GPU run builds all the others anyway.
FULLEST = {("dense", 64, "prefill_192x128"), ("paged", 256, "prefill_128x80")}
LOOP = """
/*0000*/ HGMMA.64x16x16.F32 R24, gdesc[UR8], RZ, !UPT, gsb0 ;
/*0010*/ HGMMA.64x16x16.F32 R32, R40, gdesc[UR8].tnspB, R32, gsb0 ;
/*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
/*0030*/ @P0 BRA 0x50 ;
/*0040*/ {} ;
/*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
/*0060*/ F2FP.F16.F32.PACK_AB R40, R25, R24 ;
/*0070*/ @P1 BRA 0x0 ;
/*0080*/ EXIT ;
"""


@pytest.mark.parametrize(
    ("instruction", "is_a_clash"),
    [
        ("MUFU.EX2 R24, R24", False),
        ("STS [R40], R41", False),
        ("MOV R43, R24", True),
        ("LDS.64 R39, [R2]", True),
        ("SHFL.BFLY PT, R41, R24, 0x1, 0x1f", True),
        ("FMUL R2, R39, R3", True),
    ],
)
def test_a_planted_clash_is_found(instruction, is_a_clash):
    assert bool(clashes(parsed(LOOP.format(instruction)))) == is_a_clash


@pytest.mark.parametrize(
    ("layout", "width", "tiles"),
    [
        pytest.param(
            layout,
            width,
            tiles,
            id=f"{layout}-{width}-{tiles.name}",
            marks=[] if (layout, width, tiles.name) in FULLEST else pytest.mark.gpu,
        )
        for layout in ("dense", "packed", "paged")
        for width, choices in TILES.items()
        for tiles in choices
    ],
)
def test_products_run_under_the_softmax_undisturbed(layout, width, tiles):
    (library,) = build.ensure([tiles.spec(torch.bfloat16, layout, width)])
    log = library.with_suffix(".log").read_text()
    assert not re.search(r"C75\d\d|[1-9]\d* bytes spill", log), log
    (code,) = [each for each in kernels_of(library) if any("GMMA" in line.name for line in each.values())]
    assert not clashes(code)
    listing = " ".join(line.name + line.operands for line in code.values())
    # The general step is the last. In a plain one the assembler waits sooner, which costs no time.
    under_the_product = listing.split("gsb0, 0x1")[-1].split("gsb0, 0x0")[0]
    weights, capped_logits = tiles.keys // 2, tiles.keys // 2
    assert under_the_product.count("MUFU.EX2") >= weights + capped_logits
