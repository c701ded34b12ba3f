"""The decode kernel's fullest variants compile cleanly, and the binding refits a launcher."""

import ctypes
import re

import pytest
import torch

from fused_vendor import build
from fused_vendor.backends.native.attention_decode import SHORT, TALL
from fused_vendor.backends.native.attention_params import DecodeParams
from fused_vendor.build import loader

pytestmark = pytest.mark.compile
TRIVIAL_SPILL_BYTES = 64


@pytest.mark.parametrize(("tiles", "width"), [(SHORT, 256), (TALL, 128)], ids=["widest", "tallest"])
def test_the_decode_kernel_fits_its_registers(tiles, width):
    spec = tiles.spec(torch.float16, "paged", width, False)
    log = build.ensure([spec])[0].with_suffix(".log").read_text()
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= TRIVIAL_SPILL_BYTES
    assert build.load_library(spec).fv_params_bytes() == ctypes.sizeof(DecodeParams)


def test_a_refitted_launcher_has_new_params_and_shapes_and_leaves_the_old_one_alone(monkeypatch):
    binding, seen = loader._import_binding(*build.ensure([build.BINDING])), []
    monkeypatch.setattr(loader, "loaded_binding", binding)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)
    def launch(params, workspace, stream):
        seen.append(ctypes.string_at(params, 16))

    def launcher(order):
        address, outputs = ctypes.cast(launch, ctypes.c_void_p).value, [(0, False, [2, 3, 4], torch.float16)]
        return binding.make_launcher("probe", address, b"a" * 16, [], None, None, [], outputs, -1, 0, order)

    old = launcher([1, 0, 2])
    results = build.refitted(old, b"b" * 16, [(5, 6, 7)])(), old()
    assert [(each.shape, each.stride()) for each in results] == [
        ((5, 6, 7), (7, 35, 1)),
        ((2, 3, 4), (4, 8, 1)),
    ]
    assert seen == [
        each.data_ptr().to_bytes(8, "little") + 8 * end
        for each, end in zip(results, [b"b", b"a"], strict=True)
    ]
    for params, shapes in [(b"b", [(5, 6, 7)]), (b"b" * 16, [(5, 6)]), (b"b" * 16, [])]:
        with pytest.raises(ValueError, match="must stay the same"):
            build.refitted(old, params, shapes)
    with pytest.raises(TypeError, match="only a launcher"):
        build.refitted(len, b"b" * 16, [(5, 6, 7)])
    with pytest.raises(ValueError, match="order must"):
        launcher([0, 1, 3])
