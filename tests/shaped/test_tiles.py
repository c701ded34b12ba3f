"""The tile ops, against loops that spell out what they mean."""

import itertools

import pytest
import torch

import fused_vendor as fv
from fused_vendor import extras
from tests.support import on_triton

backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def cell(x, batch, index, size):
    row, col = divmod(index, x.shape[-1] // size)
    return x[batch, :, row * size : (row + 1) * size, col * size : (col + 1) * size]


def random_ids(target, count, below):
    return torch.randint(below, (2, count), device=target.device)


@on_triton()
@backends
@pytest.mark.parametrize("size", [1, 3, 8])
def test_pack_and_unpack(target, backend, size):
    x, ids, levels = (
        target.make(2, 3, 2 * size, 5 * size),
        random_ids(target, 14, 10),
        random_ids(target, 14, 3) - 1,
    )
    packed = extras.tile_pack(x, ids, size, backend=backend)
    tiles, merged, priority = target.make(*packed.shape), x.clone(), torch.full_like(x[:, :1], -1).long()
    for batch, k in sorted(itertools.product(range(2), range(14)), key=lambda place: int(levels[place])):
        assert torch.equal(packed[batch, k], cell(x, batch, int(ids[batch, k]), size))
        cell(merged, batch, int(ids[batch, k]), size).copy_(tiles[batch, k])
        cell(priority, batch, int(ids[batch, k]), size).fill_(levels[batch, k])
    result = extras.tile_unpack(x, tiles, ids, levels, backend=backend)
    torch.testing.assert_close(result, (merged, priority), rtol=0, atol=0)


@on_triton()
@backends
def test_with_no_levels_the_later_tile_wins(target, backend):
    tiles, ids = target.tensor([1, 2, 3]).view(1, 3, 1, 1, 1), torch.tensor([[2, 0, 2]], device=target.device)
    merged, priority = extras.tile_unpack(target.full((1, 1, 1, 3), 9), tiles, ids, backend=backend)
    assert (merged.flatten().tolist(), priority.flatten().tolist()) == ([2, 9, 3], [0, -1, 0])


@on_triton(interpreted=False)
@pytest.mark.sanitize
def test_many_tiles_on_few_cells_resolve_alike_every_time(target):
    base, tiles = target.make(2, 3, 96, 96), target.make(2, 20000, 3, 2, 2)
    ids, levels = random_ids(target, 20000, 48 * 48), random_ids(target, 20000, 3) * 2**40
    for _ in range(5):
        merged, _ = target.check(extras.tile_unpack, base, tiles, ids, levels)
        assert torch.equal(merged, extras.tile_unpack(base, tiles, ids, levels, backend="torch")[0])


def calls_with(target, ids):
    x, plane = target.make(2, 3, 8, 8), target.make(2, 1, 8, 8)
    ids = torch.tensor(ids, device=target.device)
    return x, {
        extras.tile_pack: (x, ids, 4),
        extras.tile_unpack: (x, target.make(*ids.shape, 3, 4, 4), ids),
        extras.pack_op_unpack: (x, ids, 4),
        extras.gather_gate_scatter: (x, -x, plane, plane, ids, 4),
    }


@on_triton()
@backends
@pytest.mark.sanitize
@pytest.mark.parametrize("stray", [-1, 4, 2**32, -(2**63)])
def test_an_id_out_of_range_is_refused_or_has_no_effect(target, backend, stray):
    x, calls = calls_with(target, [[stray], [stray]])
    for function, arguments in calls.items():
        with pytest.raises(ValueError, match=f"^ids must be from 0 to 3, got {stray}"):
            function(*arguments, backend=backend)
        result = function(*arguments, validate=False, backend=backend)
        result = result[0] if isinstance(result, tuple) else result
        assert torch.equal(result, torch.zeros_like(result) if function is extras.tile_pack else x)


@on_triton()
def test_ids_are_checked_on_every_call_and_only_pack_op_unpack_refuses_repeats(target):
    _, calls = calls_with(target, [[0, 1, 2], [3, 1, 0]])
    target.run(extras.pack_op_unpack, *calls[extras.pack_op_unpack])
    calls[extras.pack_op_unpack][1][1, 2] = 3
    with pytest.raises(ValueError, match=r"^ids must be distinct in each row, got 3 twice in row 1"):
        target.run(extras.pack_op_unpack, *calls.pop(extras.pack_op_unpack))
    for function, arguments in calls.items():
        target.check(function, *arguments)


@on_triton(interpreted=False)
def test_a_capture_refuses_to_validate_and_stays_intact(target):
    _, calls = calls_with(target, [[0], [1]])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match=r"^validate must be False"):
            target.run(extras.tile_pack, *calls[extras.tile_pack])
        packed = target.run(extras.tile_pack, *calls[extras.tile_pack], validate=False)
    graph.replay()
    assert torch.equal(packed, target.check(extras.tile_pack, *calls[extras.tile_pack]))


@on_triton((torch.float32,))
@pytest.mark.parametrize("size", [1, 2, 5, 16])
def test_pack_op_unpack_is_its_three_steps_in_one_launch(target, size):
    x = target.make(2, 6, 2 * size, 80) if target.device == "cpu" else target.make(2, 600, 80, 80)
    cells = x[0, 0].numel() // size**2
    ids = target.make(2, cells).argsort()[:, : cells // 2]
    tiles = target.run(extras.tile_pack, x, ids, size)
    expected, _ = target.run(extras.tile_unpack, x, (2 * tiles - 1) * (0.5 - tiles).relu(), ids)
    result = fv.explain(extras.pack_op_unpack, x, ids, size, 2, -1, -1, 0.5, backend="triton")
    torch.testing.assert_close(result.output, expected)
    assert result.meta["launches"] == 1


@on_triton((torch.float32,))
def test_the_gate_and_its_composition_with_the_tile_ops(target):
    (base, heavy), (boundary, uncertainty) = target.make(2, 2, 3, 8, 12), target.make(2, 2, 1, 8, 12)
    ids, levels = random_ids(target, 4, 6), random_ids(target, 4, 3)
    alpha = torch.sigmoid(2 * boundary - 3 * uncertainty + 0.5)
    blended = target.run(extras.fusion_gate, base, heavy, boundary, uncertainty, 2, -3, 0.5)
    torch.testing.assert_close(blended, base + alpha * (heavy - base))
    expected = target.run(
        extras.tile_unpack, base, target.run(extras.tile_pack, blended, ids, 4), ids, levels
    )
    arguments = (base, heavy, boundary, uncertainty, ids, 4, 2, -3, 0.5)
    torch.testing.assert_close(
        target.run(extras.gather_gate_scatter, *arguments, levels=levels), (*expected, alpha)
    )


@on_triton((torch.float32,))
def test_a_nan_outside_the_tiles_reaches_no_gradient(target):
    x, plane, gain = target.make(2, 3, 8, 8), target.make(2, 1, 8, 8), target.make().requires_grad_()
    x[..., 4:], ids = torch.nan, random_ids(target, 1, 1)
    gated = target.run(extras.gather_gate_scatter, x, -x, plane, plane, ids, 4, gain)[0]
    (gated + target.run(extras.pack_op_unpack, x, ids, 4, gain))[..., :4].sum().backward()
    assert gain.grad.isfinite()


@on_triton((torch.float32,))
def test_the_gate_takes_narrower_maps_as_autocast_makes_them(target):
    base, plane = target.make(2, 3, 8, 8), target.make(2, 1, 8, 8).half()
    assert target.check(extras.fusion_gate, base, (2 * base).half(), plane, plane).dtype == torch.float32


def test_ids_are_checked_under_a_transform():
    with pytest.raises(ValueError, match=r"^ids must be distinct"):
        torch.func.grad(lambda x: extras.pack_op_unpack(x, torch.tensor([[0, 0]]), 2).sum())(
            torch.ones(1, 1, 4, 4)
        )
