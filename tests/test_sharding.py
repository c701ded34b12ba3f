"""Tensor parallelism, on two gloo ranks on the CPU."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import fused_vendor as fv

WHOLE, COLUMNS, ROWS = Replicate(), Shard(0), Shard(1)


def compare(mesh, function, operands, **options):
    """`operands` maps each name to a shape and a placement. Returns the result and its collectives."""
    torch.manual_seed(0)
    whole = {name: torch.randn(shape, requires_grad=True) for name, (shape, _) in operands.items()}
    sharded = {
        name: distribute_tensor(whole[name].detach(), mesh, [placement]).requires_grad_()
        for name, (_, placement) in operands.items()
    }
    with torch.no_grad(), CommDebugMode() as collectives:
        function(**sharded, **options)
    result, expected = function(**sharded, **options), function(**whole, **options)
    torch.testing.assert_close(result.full_tensor(), expected, rtol=1e-4, atol=1e-4)
    seed = torch.randn_like(expected)
    expected.backward(seed)
    result.full_tensor().backward(seed)
    for name in operands:
        torch.testing.assert_close(sharded[name].grad.full_tensor(), whole[name].grad, rtol=1e-4, atol=1e-4)
    return result, collectives.get_total_counts()


def check_linear(mesh):
    # Odd sizes make the shards uneven.
    for of_x, of_weight in itertools.product([WHOLE, Shard(0), Shard(1), Shard(2)], [WHOLE, COLUMNS, ROWS]):
        operands = {
            "x": ((3, 5, 9), of_x),
            "weight": ((7, 9), of_weight),
            "bias": ((7,), WHOLE),
            "residual": ((5, 7), WHOLE),
        }
        compare(mesh, fv.linear, operands, activation="gelu")
        compare(mesh, fv.linear, operands | {"output_scale": ((3, 1, 7), WHOLE)}, activation="silu")


def check_gated_linear(mesh):
    for gate, up in [(COLUMNS, COLUMNS), (ROWS, ROWS), (COLUMNS, ROWS)]:
        weights = {"gate_weight": ((7, 9), gate), "up_weight": ((7, 9), up)}
        compare(
            mesh,
            fv.gated_linear,
            {"x": ((5, 9), WHOLE), **weights, "gate_bias": ((7,), WHOLE), "up_bias": ((7,), COLUMNS)},
        )


def check_that_an_mlp_needs_one_reduction(mesh):
    weights = {"w1": ((12, 8), COLUMNS), "w2": ((8, 12), ROWS), "b1": ((12,), COLUMNS), "b2": ((8,), WHOLE)}
    result, collectives = compare(
        mesh, fv.mlp, {"x": ((5, 8), WHOLE), **weights, "residual": ((5, 8), WHOLE)}
    )
    assert (result.placements, collectives) == ((WHOLE,), 1)


def check_mistakes(mesh):
    x = distribute_tensor(torch.ones(4, 4), mesh, [WHOLE])
    with pytest.raises(TypeError, match="bias must be a DTensor"):
        fv.linear(x, x, torch.ones(4))
    with pytest.raises(TypeError, match="layer_norm must be given local tensors"):
        fv.layer_norm(x)


def rank_main(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for check in (check_linear, check_gated_linear, check_that_an_mlp_needs_one_reduction, check_mistakes):
        check(mesh)
    dist.destroy_process_group()


@pytest.mark.timeout(300)
def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert torch.multiprocessing.spawn(rank_main, (tmp_path / "rendezvous",), nprocs=2, join=True) is None
