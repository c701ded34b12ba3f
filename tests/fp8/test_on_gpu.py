"""What only a GPU can show of the FP8 kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fused_vendor as fv
from tests.fp8.support import check, every_scheme, random_fp8, relative_error
from tests.support import GPU, Target, on_our_kernels, shifted

pytestmark = pytest.mark.gpu

on_each_kernel = on_our_kernels(interpreted=False)
NATIVE = Target("native", GPU, torch.bfloat16)
# Few rows stay in 16 bits, and many are quantised.
both_row_counts = pytest.mark.parametrize("m", [16, 1024])


def torchs_product(x, weight):
    """Quantised in torch and multiplied by `_scaled_mm`, or else by its emulation in float32."""
    if torch.cuda.get_device_capability() != (9, 0):
        return fv.linear(x, weight, backend="torch")
    is_by_step = weight.scheme in ("group", "block")
    rounded = fv.quantize(x, "group" if is_by_step else "row")
    scale = torch.atleast_2d(weight.scale).T
    if weight.scheme != "block":
        scale = scale.expand(-1, weight.shape[0]).contiguous()
    return torch._scaled_mm(
        rounded.data,
        weight.data.T,
        rounded.scale.T.contiguous().T if is_by_step else rounded.scale,
        scale,
        out_dtype=x.dtype,
    )


@on_each_kernel
@both_row_counts
@every_scheme
@pytest.mark.parametrize("values", ["normal", "outliers", "one_sign"])
def test_the_error_is_within_that_of_torchs_fp8_product(target, m, scheme, values):
    x, weight = target.make(m, 16384), target.make(512, 16384, scale=0.01)
    if values == "outliers":
        x[:, 5::1000] *= 1e4
    elif values == "one_sign":
        x, weight = x.abs(), weight.abs()
    weight = fv.quantize(weight, scheme)
    if target == NATIVE and scheme == "group":
        target.check_or_decline({"native": "unsupported_operand"}, fv.linear, x, weight)
        return
    exact = x.double() @ weight.dequantize(torch.float64).T
    limit = 1.05 * relative_error(torchs_product(x, weight), exact)
    assert relative_error(target.run(fv.linear, x, weight), exact) <= limit


@pytest.mark.sanitize
@on_each_kernel
@pytest.mark.parametrize("scheme", ["row", "block"])
@pytest.mark.parametrize(
    "shape", [(7, 50257, 768), (333, 769, 1001), (2050, 1168, 3584), (70, 24, 65537)], ids=str
)
def test_awkward_shapes(target, scheme, shape):
    m, n, k = shape
    weight = random_fp8(target, scheme, n, k, size=k**-0.5)
    if target == NATIVE:  # which needs each row of the weight to start on 16 bytes
        weight = fv.Quantized(weight.data.new_empty(n, k + -k % 16)[:, :k].copy_(weight.data), weight.scale)
    options = {"activation": "gelu", "residual": target.make(m, n)}
    check(target, fv.linear, target.make(m, k), weight, target.make(n), **options)


@pytest.mark.sanitize
@on_each_kernel
@pytest.mark.parametrize("elements", [1, 2, 4])
def test_one_operand_at_a_time_starts_inside_its_buffer(target, elements):
    weight = random_fp8(target, "block", 2048, 256, size=0.06)
    aligned = [target.make(2048, 256), weight.data, weight.scale, target.make(2048)]
    for moved in (None, *range(4)):
        x, data, scale, bias = [shifted(t, elements) if i == moved else t for i, t in enumerate(aligned)]
        if target == NATIVE and moved == 1:
            target.check_or_decline({"native": "unaligned"}, fv.linear, x, fv.Quantized(data, scale))
        else:
            check(target, fv.linear, x, fv.Quantized(data, scale), bias)


@pytest.mark.large
@on_each_kernel
@pytest.mark.parametrize(("m", "k"), [(524304, 4096), (2**23 + 16, 256)])
def test_the_last_rows_of_over_2_to_the_31_elements(target, m, k):
    x, weight = torch.empty(m, k, device=GPU, dtype=target.dtype).normal_(), random_fp8(target, "block", k, k)
    whole = fv.explain(fv.linear, x, weight, backend=target.backend)
    last = target.run(fv.linear, x[-200:], weight, config=whole.meta["config"])
    assert torch.equal(whole.output[-200:], last)


@on_each_kernel
@both_row_counts
def test_a_first_call_is_captured_and_replayed_on_a_new_x(target, m, cold_plans):
    x, weight = target.make(m, 400), random_fp8(target, "block", 528, 400)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fv.linear(x, weight, backend=target.backend)
    x.normal_(std=50)
    graph.replay()
    assert torch.equal(result, target.run(fv.linear, x, weight))


@on_each_kernel
@both_row_counts
def test_threads_on_their_own_streams_give_the_serial_bits(target, m, cold_plans):
    inputs, weight = target.make(8, m, 8192), random_fp8(target, "row", 256, 8192)
    torch.cuda.synchronize()

    def on_a_stream(x):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            result = fv.linear(x, weight, backend=target.backend)
        stream.synchronize()
        return result

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(on_a_stream, inputs))
    assert torch.equal(torch.stack(results), torch.stack([target.run(fv.linear, x, weight) for x in inputs]))


@on_each_kernel
def test_inductor_runs_the_kernels(target):
    x, weight = target.make(300, 400), random_fp8(target, "block", 528, 400)
    compiled = torch.compile(lambda *given: fv.linear(*given, backend=target.backend), fullgraph=True)
    assert torch.equal(compiled(x, weight), target.run(fv.linear, x, weight))


@pytest.mark.parametrize(("scheme", "backend"), [("row", "native"), ("block", "native"), ("group", "triton")])
def test_auto_takes_our_kernel_where_it_can(scheme, backend):
    x, weight = NATIVE.make(300, 400), random_fp8(NATIVE, scheme, 528, 400)
    assert fv.explain(fv.linear, x, weight).backend == backend
