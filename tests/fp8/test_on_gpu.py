"""What only a GPU can show of the FP8 kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_vendor as fv
from tests.fp8.support import check, every_scheme, random_fp8, relative_error
from tests.support import GPU, Target, shifted

pytestmark = pytest.mark.gpu

TRITON = Target("triton", GPU, torch.bfloat16)
# Few rows stay in 16 bits, and many are quantised.
both_row_counts = pytest.mark.parametrize("m", [16, 1024])


def on_triton(*args, **kwargs):
    return fv.linear(*args, **kwargs, backend="triton")


def torchs_product(x, weight):
    """Quantised in torch and multiplied by `_scaled_mm`, or else by its emulation in float32."""
    if weight.scheme != "row" or torch.cuda.get_device_capability() != (9, 0):
        return fv.linear(x, weight, backend="torch")
    rounded = fv.quantize(x, "row")
    return torch._scaled_mm(rounded.data, weight.data.T, rounded.scale, weight.scale.T, out_dtype=x.dtype)


@both_row_counts
@every_scheme
@pytest.mark.parametrize("values", ["normal", "outliers", "one_sign"])
def test_the_error_is_within_that_of_torchs_fp8_product(m, scheme, values):
    x, weight = TRITON.make(m, 16384), TRITON.make(512, 16384, scale=0.01)
    if values == "outliers":
        x[:, 5::1000] *= 1e4
    elif values == "one_sign":
        x, weight = x.abs(), weight.abs()
    weight = fv.quantize(weight, scheme)
    exact = x.double() @ weight.dequantize(torch.float64).T
    assert relative_error(on_triton(x, weight), exact) <= 1.05 * relative_error(
        torchs_product(x, weight), exact
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize(
    "shape", [(7, 50257, 768), (333, 769, 1001), (2050, 1168, 3584), (70, 24, 65537)], ids=str
)
def test_awkward_shapes(scheme, shape):
    m, n, k = shape
    weight = random_fp8(TRITON, scheme, n, k, size=k**-0.5)
    check(
        TRITON,
        fv.linear,
        TRITON.make(m, k),
        weight,
        TRITON.make(n),
        activation="gelu",
        residual=TRITON.make(m, n),
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("elements", [1, 2, 4])
def test_one_operand_at_a_time_starts_inside_its_buffer(elements):
    weight = random_fp8(TRITON, "block", 2048, 256, size=0.06)
    aligned = [TRITON.make(2048, 256), weight.data, weight.scale, TRITON.make(2048)]
    for moved in (None, *range(4)):
        x, data, scale, bias = [shifted(t, elements) if i == moved else t for i, t in enumerate(aligned)]
        check(TRITON, fv.linear, x, fv.Quantized(data, scale), bias)


@pytest.mark.large
@pytest.mark.parametrize(("m", "k"), [(524304, 4096), (2**23 + 16, 256)])
def test_the_last_rows_of_over_2_to_the_31_elements(m, k):
    x, weight = torch.empty(m, k, device=GPU, dtype=TRITON.dtype).normal_(), random_fp8(TRITON, "block", k, k)
    whole = fv.explain(fv.linear, x, weight, backend="triton")
    assert torch.equal(whole.output[-200:], on_triton(x[-200:], weight, config=whole.meta["config"]))


@both_row_counts
def test_a_first_call_is_captured_and_replayed_on_a_new_x(m, cold_plans):
    x, weight = TRITON.make(m, 400), random_fp8(TRITON, "block", 528, 400)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = on_triton(x, weight)
    x.normal_(std=50)
    graph.replay()
    assert torch.equal(result, on_triton(x, weight))


@both_row_counts
def test_threads_on_their_own_streams_give_the_serial_bits(m, cold_plans):
    inputs, weight = TRITON.make(8, m, 8192), random_fp8(TRITON, "row", 256, 8192)
    torch.cuda.synchronize()

    def on_a_stream(x):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            result = on_triton(x, weight)
        stream.synchronize()
        return result

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(on_a_stream, inputs))
    assert torch.equal(torch.stack(results), torch.stack([on_triton(x, weight) for x in inputs]))


def test_inductor_runs_the_kernels():
    x, weight = TRITON.make(300, 400), random_fp8(TRITON, "block", 528, 400)
    assert torch.equal(torch.compile(on_triton, fullgraph=True)(x, weight), on_triton(x, weight))


def test_auto_takes_triton_and_the_other_back_ends_refuse():
    x, weight = TRITON.make(300, 400), random_fp8(TRITON, "row", 528, 400)
    assert fv.explain(fv.linear, x, weight).backend == "triton"
    for backend in [name for name in ("native", "cutlass", "cublaslt") if fv.availability()[name]]:
        with pytest.raises(fv.BackendError, match=r"no FP8 weights|does not quantise x"):
            fv.linear(x, weight, backend=backend)
