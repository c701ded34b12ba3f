"""What must hold for every shipped configuration."""

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.cutlass.gemm import CONFIGS as CUTLASS
from fused_vendor.backends.native.gemm_configs import CONFIGS as NATIVE
from fused_vendor.backends.triton.gemm import CONFIGS as TRITON
from tests.support import GPU, HALF_DTYPES, Target

pytestmark = pytest.mark.gpu
# A tile's cluster is only an argument, so a few tiles stand for all in the unusual ones.
TILES = ["pingpong_128x192_c1x2", "pingpong_64x64_c1x1", "cooperative_128x224_c2x1", "doubles_128x128_c1x2"]
ONLY_GATED = "cooperative_256x160"
NATIVE_SAMPLE = [
    name
    for name, config in NATIVE.items()
    if not name.startswith(ONLY_GATED)
    and (
        getattr(config, "has_usual_cluster", True)
        or config.tile in ("pingpong_64x128", "pingpong_192x128", "cooperative_128x80")
    )
]
SHIPPED = {"native": NATIVE_SAMPLE, "cutlass": CUTLASS, "triton": TRITON, "cublaslt": ["heuristic0_m512"]}


def on_configs(backends=tuple(SHIPPED), dtypes=(torch.bfloat16,)):
    found = [(Target(b, GPU, dtype), config) for b in backends for dtype in dtypes for config in SHIPPED[b]]
    return pytest.mark.parametrize(("target", "config"), found, ids=str)


def trits(target, *shape):
    """Mostly zeros, so that every sum is exact in bf16."""
    signs = torch.randint(-1, 2, shape, device=target.device)
    return (signs * (torch.rand(shape, device=target.device) < 0.5)).to(target.dtype)


def assert_exact(target, config, x, weight, bias, residual, repeats=1, scale=None):
    expected = (x.double() @ weight.double().T + bias) * (1 if scale is None else scale) + residual
    for _ in range(repeats):
        out = torch.full_like(residual, torch.nan)
        target.run(fv.linear, x, weight, bias, output_scale=scale, residual=residual, out=out, config=config)
        assert torch.equal(out.double(), expected)


def unaligned(matrix):
    return torch.cat([matrix[:, :1], matrix], 1)[:, 1:]


def operands(target, m, n, k):
    return trits(target, m, k), trits(target, n, k), trits(target, n), trits(target, m, n)


@on_configs(dtypes=HALF_DTYPES)
def test_exact_integers(target, config):
    # Ragged in M, N and K, with several tiles for each SM.
    assert_exact(target, config, *operands(target, 4500, 3592, 584), repeats=5)


@pytest.mark.sanitize
@on_configs()
def test_exact_integers_on_a_small_problem(target, config):
    assert_exact(target, config, *operands(target, 300, 280, 584))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "config", ["pingpong_192x128_c1x2", "cooperative_128x256_c2x1", "pingpong_64x64_c1x1"]
)
def test_exact_integers_with_a_scale_and_an_fp32_residual(config):
    target = Target("native", GPU, torch.bfloat16)
    x, weight, bias, residual = operands(target, 300, 284, 584)
    assert_exact(target, config, x, weight, bias, residual.float() + 2**-10, scale=trits(target, 284))


@on_configs(["native", "triton"])
def test_exact_integers_in_each_variant_of_the_kernel(target, config):
    assert_each_variant_exact(target, config, 3000, 2568)


@pytest.mark.sanitize
@pytest.mark.parametrize("config", ["pingpong_64x128_c2x4", "cooperative_128x64_c2x4"])
def test_each_variant_where_a_cluster_overhangs_the_matrix(config):
    assert_each_variant_exact(Target("native", GPU, torch.bfloat16), config, 300, 280)


def test_exact_integers_on_the_tile_that_is_only_gated():
    target = Target("native", GPU, torch.bfloat16)
    (x, gate, gate_bias, _), (_, up, up_bias, _) = (operands(target, 3000, 2568, 584) for _ in range(2))
    options = {"activation": "relu", "config": f"{ONLY_GATED}_c1x2"}
    result = target.run(fv.gated_linear, x, gate, up, gate_bias, up_bias, **options)
    sums = (x.double() @ gate.double().T + gate_bias).relu() * (x.double() @ up.double().T + up_bias)
    assert torch.equal(result, sums.to(target.dtype))


def assert_each_variant_exact(target, config, m, n):
    x, weight, bias, residual = operands(target, m, n, 584)
    up, up_bias = trits(target, *weight.shape), trits(target, *bias.shape)
    gate_sums, up_sums = x.double() @ weight.double().T + bias, x.double() @ up.double().T + up_bias
    assert_exact(target, config, x, weight, bias, residual, scale=trits(target, m, 1).expand(-1, n).clone())
    plain = target.run(fv.linear, x, weight, bias, activation="relu", config=config)
    assert torch.equal(plain.double(), gate_sums.relu())

    for restride in (lambda t: t, lambda t: t.T.contiguous().T):
        for addend in (
            residual,
            residual.float(),
            *[unaligned(each) for each in (residual, residual.float())],
        ):
            if config in target.configs(fv.linear, x, restride(weight), residual=addend):
                assert_exact(target, config, x, restride(weight), bias, addend)
        arguments = (x, restride(weight), restride(up), bias, up_bias)
        if config in target.configs(fv.gated_linear, *arguments):
            result = target.run(fv.gated_linear, *arguments, activation="relu", config=config)
            assert torch.equal(result, (gate_sums.relu() * up_sums).to(target.dtype))


@on_configs()
def test_chained_launches_see_each_others_results(target, config):
    """With dependent launch a kernel starts while the last one still writes what it will read."""
    size = 512
    start, fixed = target.make(size, size), target.make(size, size, scale=0.7 * size**-0.5)
    bias = target.make(size)

    def chain(after_each):
        last = start
        for step in range(1000):
            x, weight, residual = [(last, fixed, start), (start, fixed, last), (fixed, last, start)][step % 3]
            last = fv.linear(x, weight, bias, residual=residual, backend=target.backend, config=config)
            after_each()
        return last

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    # In a graph, launches follow each other more closely than the host can issue them.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    graph.replay()
    assert torch.equal(replayed, expected)
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "config", [*TILES, "pingpong_192x128_c1x2", "cooperative_128x128_c2x1", "streaming_32x128_k3"]
)
def test_exact_integers_where_threads_move_the_operands(config):
    """An odd width starts rows at every distance from a 16-byte boundary."""
    target = Target("native", GPU, torch.bfloat16)
    for m, n in [(300, 459), (4099, 2050)]:
        x, weight, bias, residual = operands(target, m, n, 136)
        assert_exact(target, config, x, weight, bias, residual)
        if config in target.configs(fv.linear, x, weight, residual=residual.float()):
            assert_exact(target, config, x, weight, bias, residual.float(), scale=trits(target, m, 1))
        assert_exact(target, config, x, weight, bias, residual, scale=unaligned(trits(target, m, n)))
        shared = target.run(fv.linear, x, weight[:456], residual=residual[0, :456], config=config)
        assert torch.equal(shared.double(), x.double() @ weight[:456].double().T + residual[0, :456])
        if config in target.configs(fv.gated_linear, x, weight, weight):
            gated = target.run(fv.gated_linear, x, weight, weight.flip(0), activation=None, config=config)
            sums = x.double() @ weight.double().T
            assert torch.equal(gated, (sums * sums.flip(1)).to(target.dtype))


@pytest.mark.parametrize("config", [*TILES, "cooperative_128x64_c2x4", "streaming_16x64_k2"])
def test_stale_rows_of_a_ragged_tile_reach_no_result(config):
    target = Target("native", GPU, torch.bfloat16)
    x, weight, bias, residual = operands(target, 270, 264, 1096)
    poison = torch.full_like(x, torch.nan)
    for m in range(1, 270):
        target.run(fv.linear, poison, weight, config=config)  # leaves NaN in shared memory
        assert_exact(target, config, x[:m], weight, bias, residual[:m])


@pytest.mark.parametrize("config", ["pingpong_64x64_c1x1", "cooperative_128x128_c2x1"])
def test_tma_and_threads_give_the_same_bits(config):
    """Threads load a residual that all rows share, unless there is only one row."""
    target = Target("native", GPU, torch.bfloat16)
    x, weight = target.make(2, 64), target.make(2**18, 64, scale=0.1)
    options = {"output_scale": target.make(2**18), "residual": target.make(2**18), "activation": "gelu"}
    one, two = (target.run(fv.linear, x[:m], weight, **options, config=config) for m in (1, 2))
    assert torch.equal(one, two[:1])


@on_configs()
def test_a_pinned_config_gives_a_row_the_same_bits_at_any_m(target, config):
    x, weight = target.make(1500, 2048), target.make(1024, 2048, scale=0.03)
    bias, residual = target.make(1024), target.make(1500, 1024)

    def rows(first, end):
        options = {"activation": None, "residual": residual[first:end], "config": config}
        return target.run(fv.linear, x[first:end], weight, bias, **options)

    whole = rows(0, 1500)
    for first, end in [(0, 1), (5, 21), (77, 206), (900, 1500)]:
        assert torch.equal(rows(first, end), whole[first:end])
