"""q, k and v with the write into a paged cache, on the emulator and on a GPU."""

import contextlib

import pytest
import torch

from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.qkv import QKV_LINEAR, Arguments
from fused_vendor.ops.qkv_pages import QKV_LINEAR_INTO_PAGES
from tests.emulator import emulated
from tests.support import GPU

K, HEAD, PAGES, PAGE = 136, 128, 11, 12
OPTIONS = (HEAD, 1e-6, False, None)
UNWRITTEN = 77.0


@pytest.fixture(
    params=[
        pytest.param("emulator", marks=pytest.mark.compile),
        pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.sanitize]),
    ]
)
def device(request):
    with contextlib.nullcontext() if request.param == "gpu" else emulated(sm_count=4):
        yield GPU if request.param == "gpu" else "cpu"


def integers(*shape, device, most=1):
    return torch.randint(-most, most + 1, shape, device=device).bfloat16()


def layer(tokens, device):
    """Its sums are exact. Every fifth token is padding, and the others are scattered over the pages."""
    slots = torch.randperm(PAGES * PAGE, device=device)[:tokens]
    slots[2::5] = -1
    pages = torch.full((PAGES, PAGE, 2, 2 * HEAD), UNWRITTEN, dtype=torch.bfloat16, device=device)
    k_cache, v_cache = pages.transpose(1, 2).chunk(2, -1)
    weights = [integers(heads * HEAD, K, device=device) for heads in (3, 2, 2)]
    cos, sin = integers(2, tokens, HEAD, device=device)
    given = Arguments(integers(tokens, K, device=device), *weights, cos=cos, sin=sin)
    return given._replace(k_cache=k_cache, v_cache=v_cache, position=slots[:, None]), pages


def assert_written(given, pages, q):
    """Against the op that writes no cache."""
    expected_q, *others = QKV_LINEAR.reference(*QKV_LINEAR.tensors(given), *OPTIONS)
    slots, expected = given.position[:, 0], torch.full_like(pages, UNWRITTEN)
    rows = torch.cat([each.unflatten(-1, (2, HEAD)) for each in others], -1)
    expected.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]
    assert torch.equal(q, expected_q) and torch.equal(pages, expected)


def call(given, **choice):
    return QKV_LINEAR_INTO_PAGES.call(*QKV_LINEAR_INTO_PAGES.tensors(given), *OPTIONS, **choice)


@pytest.mark.parametrize(
    "counts", [(1, 3, 13), pytest.param((131, 130), marks=pytest.mark.thorough)], ids=str
)
def test_each_token_goes_to_its_slot_and_padding_nowhere(device, counts):
    """The later counts reuse the plan of one before."""
    for tokens in counts:
        given, pages = layer(tokens, device)
        assert_written(given, pages, call(given, backend="native"))


@pytest.mark.thorough
def test_a_folded_norm_writes_the_same(device):
    given, pages = layer(13, device)
    given = given._replace(x=given.x.where(given.x != 0, 1))  # its mean square is 1
    op = after_norm(QKV_LINEAR_INTO_PAGES)
    arguments = (*op.product.tensors(given._replace(x=4 * given.x)), *OPTIONS)
    assert_written(given, pages, op.call(*op.joined(arguments, None, 0.0), backend="native"))


@pytest.mark.parametrize("is_all_padding", [False, True])
def test_the_reference_does_the_same(is_all_padding):
    given, pages = layer(13, "cpu")
    if is_all_padding:
        given.position.fill_(-1)
    assert_written(given, pages, call(given, backend="torch"))
