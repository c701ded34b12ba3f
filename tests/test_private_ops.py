"""The ops that only the compile back end and `optimize` call."""

from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor.core.device import facts_of
from fused_vendor.ops.adapted import ADAPTED
from fused_vendor.ops.fp8_result import INTO_FP8, QUANTIZE_ROWS
from fused_vendor.ops.modulated_norm import MODULATED_NORM
from fused_vendor.ops.normed_linear import NORMED_LINEAR
from fused_vendor.ops.normed_rotary import NORMED_ROTARY
from fused_vendor.ops.qkv import QKV_LINEAR, QKV_LINEAR_INTO_CACHE, Arguments
from fused_vendor.ops.qkv_pages import QKV_LINEAR_INTO_PAGES
from fused_vendor.ops.rotary import ROTARY
from fused_vendor.runtime import dispatch
from fused_vendor.tools import accuracy
from tests.fp8.support import random_fp8, relative_error
from tests.support import (
    GPU,
    H100,
    HALF_DTYPES,
    Target,
    assert_same_strides,
    on_triton,
    sample_names,
    sample_of,
    targets,
)

NATIVE = Target("native", GPU, torch.bfloat16)
on_native = pytest.mark.parametrize("target", targets(["native"], HALF_DTYPES))


def samples_of(*ops):
    cases = [pytest.param(op, name, id=f"{op.name}-{name}") for op in ops for name in sample_names(op)]
    return pytest.mark.parametrize(("op", "name"), cases)


def with_caches(op, function):
    """A function that leaves the given caches alone, and returns its own among the results."""

    def call(*arguments):
        names = (*op.tensor_names, *op.option_schema)
        own = {
            name: each.clone() if name in op.overwrites else each
            for name, each in zip(names, arguments, strict=True)
        }
        return (*accuracy.as_tuple(function(*own.values())), *[own[name] for name in op.overwrites])

    return call


def check(target, op, arguments):
    """In every configuration."""
    count = len(op.tensor_names)
    problem = op.describe(facts_of(arguments[0].device), arguments[:count], arguments[count:])
    reference = with_caches(op, op.reference)
    yardsticks = accuracy.yardsticks(reference, arguments)
    for config in op.implementation(target.backend).configs(problem):
        run = with_caches(
            op, lambda *given, config=config: op.call(*given, backend=target.backend, config=config)
        )
        results = run(*arguments)
        violations = [each.violation(result) for each, result in zip(yardsticks, results, strict=True)]
        assert not any(violations), (config, violations)
        assert_same_strides(results, reference(*arguments))


@pytest.mark.sanitize
@on_triton((*HALF_DTYPES, torch.float32))
@samples_of(ROTARY, NORMED_ROTARY, MODULATED_NORM)
def test_the_steps_between_products(target, op, name):
    check(target, op, sample_of(op, name, target.make).args)


@pytest.mark.sanitize
@pytest.mark.gpu
@samples_of(QKV_LINEAR, QKV_LINEAR_INTO_CACHE, QKV_LINEAR_INTO_PAGES)
def test_qkv(op, name):
    check(NATIVE, op, sample_of(op, name, NATIVE.make).args)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (16, 1), (2, 700)])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_qkv_at_a_real_layers_size(batch, length, in_fp8):
    make, widths = NATIVE.make, (4096, 1024, 1024)
    weights = [random_fp8(NATIVE, "row", each, 2048, size=0.02) for each in widths]
    stored = [each.data if in_fp8 else each.dequantize() for each in weights]
    steps = {
        "q_norm": make(128),
        "k_norm": make(128),
        "cos": make(1, length, 128),
        "sin": make(1, length, 128),
    }
    scales = {f"{name}_scale": each.scale for name, each in zip("qkv", weights, strict=True) if in_fp8}
    caches = {name: make(batch, 8, 1000, 128) for name in ("k_cache", "v_cache")}
    position = torch.tensor(250, device=GPU)
    given = Arguments(make(batch, length, 2048), *stored, **steps, **scales, **caches, position=position)
    check(NATIVE, QKV_LINEAR_INTO_CACHE, (*QKV_LINEAR_INTO_CACHE.tensors(given), 128, 1e-6, False, None))


@pytest.mark.sanitize
@on_native
@samples_of(QUANTIZE_ROWS)
def test_quantising_a_norm(target, op, name):
    x, weight, bias, scheme, norm, eps = arguments = sample_of(op, name, target.make).args
    wide = [each if each is None else each.double() for each in (weight, bias)]
    exact = {
        None: lambda: x.double(),
        "rms_norm": lambda: torch.rms_norm(x.double(), x.shape[-1:], wide[0], eps),
        "layer_norm": lambda: torch.layer_norm(x.double(), x.shape[-1:], *wide, eps),
    }[norm]()
    found, expected = [
        fv.Quantized(*each) for each in (op.call(*arguments, backend="native"), op.reference(*arguments))
    ]
    assert found.scheme == expected.scheme == scheme
    errors = [relative_error(each.dequantize(torch.float64), exact) for each in (found, expected)]
    assert errors[0] <= 1.05 * errors[1]


@pytest.mark.sanitize
@pytest.mark.gpu
@samples_of(*INTO_FP8.values())
def test_a_product_that_quantises_gives_the_bits_of_two_launches(op, name):
    arguments = sample_of(op, name, NATIVE.make).args
    problem = op.describe(facts_of(arguments[0].device), arguments[:-2], arguments[-2:])
    for config in op.implementation("native").configs(problem):
        product = dispatch.call(op.product, arguments[:-2], arguments[-2:], "native", config)
        (data, scale), expected = (
            op.call(*arguments, backend="native", config=config),
            fv.quantize(product, "group"),
        )
        assert torch.equal(scale, expected.scale) and torch.equal(data.float(), expected.data.float()), config


@pytest.mark.parametrize(("k", "bucket"), [(64, "16x256x64"), (60, "16x256x60,unaligned")])
def test_q_k_and_v_are_named_unaligned_only_if_they_are(k, bucket):
    given = Arguments(*[torch.empty(rows, k, dtype=torch.bfloat16) for rows in (16, 128, 64, 64)])
    assert QKV_LINEAR.describe(H100, QKV_LINEAR.tensors(given), (0, 0.0, False, None)).bucket() == bucket


@pytest.mark.sanitize
@pytest.mark.gpu
@samples_of(NORMED_LINEAR)
def test_a_product_with_its_norm(op, name):
    check(NATIVE, op, sample_of(op, name, NATIVE.make).args)


@pytest.mark.sanitize
@pytest.mark.gpu
@samples_of(*ADAPTED.values())
def test_layers_with_adapters(op, name):
    check(NATIVE, op, sample_of(op, name, NATIVE.make).args)


@pytest.mark.gpu
def test_an_adapter_at_a_real_layers_size():
    make = NATIVE.make
    layer = (
        make(2, 2100, 3072),
        make(3072, 3072, scale=0.02),
        make(3072),
        make(2, 1, 3072),
        make(2, 2100, 3072),
    )
    check(NATIVE, ADAPTED["linear"], (*layer, make(2, 2100, 32), make(3072, 32, scale=0.1), None))


def normed_layer(target, rows, width, centred=True):
    make = target.make
    x, weight, (bias, *vectors) = make(rows, 256), make(width, 256, scale=0.06), make(3, width)
    return [
        x,
        weight,
        bias,
        None,
        make(rows, width),
        vectors[0],
        vectors[1] if centred else None,
        centred,
        1e-5,
    ]


@on_native
@pytest.mark.parametrize(("rows", "width"), [(1, 384), (20001, 768), (9000, 1536)])
def test_a_product_with_its_norm_over_many_rounds(target, rows, width):
    check(target, NORMED_LINEAR, normed_layer(target, rows, width))


@pytest.mark.gpu
def test_a_folded_norm_takes_a_mean_far_from_zero_and_outliers():
    arguments = normed_layer(NATIVE, 500, 768)
    arguments[4][:250] += 200
    arguments[4][250:, 700] = 25_000
    check(NATIVE, NORMED_LINEAR, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [-1, 0x7FC0, 0x7F80], ids=["all_ones", "nan", "inf"])
@pytest.mark.parametrize("centred", [False, True])
def test_a_folded_norm_keeps_a_bad_value_to_its_row(bits, centred):
    arguments = normed_layer(NATIVE, 500, 768, centred)
    clean = NORMED_LINEAR.call(*arguments, backend="native")
    arguments[4].view(torch.int16)[77, 300] = bits
    result, others = NORMED_LINEAR.call(*arguments, backend="native"), torch.arange(500) != 77
    assert result[77].isnan().any() and torch.equal(result[others], clean[others])


@pytest.mark.gpu
@pytest.mark.parametrize("sm_count", [1, 2, 6, 8, 20])
def test_a_folded_norm_gives_the_same_bits_when_told_of_few_sms(sm_count):
    """With fewer than a row's blocks it runs twice. The GPU is whole, so a wrong choice cannot hang it."""
    *tensors, centred, eps = arguments = normed_layer(NATIVE, 1500, 768)
    facts = replace(facts_of(tensors[0].device), sm_count=sm_count)
    native, problem = (
        NORMED_LINEAR.implementation("native"),
        NORMED_LINEAR.describe(facts, tensors, (centred, eps)),
    )
    for config in native.configs(problem):
        run = native.prepare(problem, config).run
        assert torch.equal(run(*tensors), NORMED_LINEAR.call(*arguments, backend="native", config=config))


@pytest.mark.gpu
def test_folded_norms_on_streams_that_share_the_gpu_finish_with_the_same_bits():
    layers = [normed_layer(NATIVE, rows, 768) for rows in (600, 2500, 9000, 20000)]
    expected = [NORMED_LINEAR.call(*each, backend="native") for each in layers]
    streams, results = [torch.cuda.Stream(priority=-(number % 2)) for number in range(len(layers))], []
    torch.cuda.synchronize()
    for stream, layer in [*zip(streams, layers, strict=True)] * 20:
        with torch.cuda.stream(stream):
            results.append(NORMED_LINEAR.call(*layer, backend="native"))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 20))
