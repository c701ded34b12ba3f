"""Tensor parallelism, on two gloo ranks on the CPU."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import fused_vendor as fv
from fused_vendor.core.schemes import SCHEMES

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


def check_fp8(mesh):
    def spread(value, placement=WHOLE):
        if not isinstance(value, fv.Quantized):
            return distribute_tensor(value, mesh, [placement], src_data_rank=None)
        is_cut = value.scheme == "group" or (value.scheme, placement) == ("row", COLUMNS)
        return fv.Quantized(
            spread(value.data, placement), spread(value.scale, placement if is_cut else WHOLE), value.dtype
        )

    def assert_same(result, expected):
        torch.testing.assert_close(result.full_tensor(), expected, rtol=1e-4, atol=1e-4)

    def quantized(scheme, n, k):
        return fv.quantize(torch.randn(n, k) * torch.rand(n, 1) * torch.rand(k) / 4, scheme)

    torch.manual_seed(0)
    x, bias, fp8_x = torch.randn(5, 256), torch.randn(300), quantized("row", 5, 256)
    # A rank's 150 rows end inside a block.
    for scheme, placement in itertools.product(SCHEMES, [COLUMNS, ROWS]):
        weight = quantized(scheme, 300, 256)
        result = fv.linear(
            spread(fp8_x, Shard(0)), spread(weight, placement), spread(bias), activation="gelu"
        )
        assert_same(result, fv.linear(fp8_x, weight, bias, activation="gelu"))
        result = fv.gated_linear(spread(fp8_x), *[spread(weight, placement)] * 2)
        assert_same(result, fv.gated_linear(fp8_x, weight, weight))
    # Groups do not cross ranks, so each rank quantises its part of the hidden rows as one process would.
    w1, w2 = quantized("block", 512, 256), quantized("block", 300, 512)
    sharded = spread(x), spread(w1, COLUMNS), spread(w2, ROWS)
    with CommDebugMode() as collectives:
        result = fv.mlp(*sharded)
    assert_same(result, fv.mlp(x, w1, w2))
    assert collectives.get_total_counts() == 1
    with pytest.raises(ValueError, match="each rank's part of K must be a multiple of 128"):
        fv.linear(spread(torch.ones(5, 384)), spread(quantized("block", 8, 384), ROWS))
    with pytest.raises(TypeError, match="weight_scale must be a DTensor"):
        fv.linear(spread(x), fv.Quantized(spread(w1.data), w1.scale))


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
    check_fp8(mesh)
    dist.destroy_process_group()


@pytest.mark.timeout(300)
def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert torch.multiprocessing.spawn(rank_main, (tmp_path / "rendezvous",), nprocs=2, join=True) is None
