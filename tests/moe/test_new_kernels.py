"""The native experts in 4 bits, and with the options of gpt-oss and Llama 4."""

import re
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.native.moe import NativeMoe
from fused_vendor.backends.native.moe_configs import COPIES_FROM_INNER, FOUR_BIT
from fused_vendor.core.formats import FORMATS
from fused_vendor.core.op import Sample
from fused_vendor.ops.moe import EXTENDED_MOE, MOE
from fused_vendor.policy import backends
from fused_vendor.tools.workloads import problem_of
from tests.build.machine_code import clashes, early_releases, kernels_of
from tests.four_bit.support import MXFP4, assert_as_accurate
from tests.four_bit.test_experts import GPT_OSS, by_hand
from tests.moe.exact_checks import (
    BOTH_MXFP4,
    CLAMPED,
    INT4_PAIRS,
    WEIGHTED,
    check_16_bits,
    check_every_mxfp4_code_under_every_scale,
    check_four_bits,
    check_fp8,
)
from tests.support import GPU, H100, HALF_DTYPES, targets

NATIVE = NativeMoe()
FOUR_BIT_CONFIGS = [each.name for each in FOUR_BIT]
every_four_bit_config = pytest.mark.parametrize("config", FOUR_BIT_CONFIGS)


def on_native(*dtypes):
    return pytest.mark.parametrize("target", targets(["native"], dtypes))


def gpt_oss_problem(tokens, format="mxfp4", change=lambda parts: parts, dtype=torch.bfloat16):
    """`change` gets each weight's parts by name. Those of int4 are the dearest to decode."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def weight(rows):
        parts = {"scale": empty(32, rows, 90, dtype=torch.uint8 if format == "mxfp4" else torch.float16)}
        parts |= {"zeros": empty(32, rows, 90, dtype=torch.uint8)} if format == "int4" else {}
        return fv.Quantized(
            empty(32, rows, 360, dtype=torch.int32), dtype=dtype, format=format, **change(parts)
        )

    routing = empty(tokens, 4, dtype=torch.int32), empty(tokens, 4)
    sample = Sample("", (empty(tokens, 2880), weight(5760), weight(2880), *routing), GPT_OSS)
    return problem_of(EXTENDED_MOE.of(FORMATS[format]), sample, H100)


def test_the_tile_grows_with_an_experts_rows():
    chosen = [NATIVE.default_config(gpt_oss_problem(tokens)) for tokens in (1, 16, 32, 256, 16384)]
    assert chosen == [FOUR_BIT_CONFIGS[0], *FOUR_BIT_CONFIGS]


def test_what_the_4_bit_kernels_cannot_read_is_declined():
    def reason(**changed):
        decline = NATIVE.decline(
            gpt_oss_problem(
                5, "int4", lambda parts: parts | {name: each(parts) for name, each in changed.items()}
            )
        )
        return decline and decline.reason

    assert reason() is None
    assert reason(scale=lambda parts: parts["scale"].mT.contiguous().mT) == "unaligned"
    assert reason(zeros=lambda parts: parts["zeros"][:, :1].expand_as(parts["zeros"])) == "unaligned"
    assert reason(order=lambda parts: parts["zeros"].new_empty(32, 2880).int()) == "unsupported_operand"
    shifted = replace(problem := gpt_oss_problem(5), down_scale=replace(problem.down_scale, alignment=2))
    assert NATIVE.decline(shifted).reason == "unaligned"


def test_auto_prefers_them_in_every_form():
    assert [backends.preferred(op, None)[0] for op in dict.fromkeys((MOE, *MOE.forms()))] == ["native"] * 8


@pytest.mark.compile
@pytest.mark.parametrize(
    ("format", "config"),
    [
        # A GPU run builds the others anyway.
        pytest.param(
            format, config, marks=[] if (format, config) == ("mxfp4", "grouped_384x64") else pytest.mark.gpu
        )
        for format in ("mxfp4", "int4")
        for config in FOUR_BIT_CONFIGS
    ],
)
def test_nothing_spills_or_touches_a_running_products_registers(format, config):
    problem = replace(gpt_oss_problem(1, format), interleaved=format == "mxfp4")
    if format == "int4":
        problem = replace(problem, down_zeros=None)  # as in INT4_PAIRS
    (library,) = build.ensure(NATIVE.builds(problem, config))
    log = library.with_suffix(".log").read_text()
    assert not re.search(r"C75\d\d|[1-9]\d* bytes spill", log), log
    products = [code for code in kernels_of(library) if any("MMA." in each.name for each in code.values())]
    assert len(products) >= 2 and not any(map(clashes, products))
    assert not any(map(early_releases, products))


@pytest.mark.sanitize
@on_native(torch.bfloat16)
@pytest.mark.parametrize("config", ["grouped_128x32", "grouped_256x192"])
@pytest.mark.parametrize("options", [CLAMPED, WEIGHTED], ids=["gpt_oss", "llama_4"])
def test_the_options_in_16_bits(target, config, options, record_property):
    record_property("runs", ("extended_moe", "native"))
    for sizes in [(1, 72, 88), (16, 576, 264), (330, 264, 200), (330, 256, COPIES_FROM_INNER)]:
        check_16_bits(target, *sizes, options, config=config, is_transposed=True)


@pytest.mark.sanitize
@on_native(torch.float16)
@pytest.mark.parametrize("config", ["grouped_128x32", "grouped_256x128"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_options_in_fp8(target, config, interleaved, record_property):
    record_property("runs", ("fp8_extended_moe", "native"))
    for scheme, tokens in (("row", 1), ("block", 16), ("block", 330)):
        check_fp8(target, scheme, tokens, 272, 144, interleaved=interleaved, config=config)


FOUR_BIT_SIZES = [(1, 2880, 576), (16, 576, 2880), (17, 32, 32), (330, 1088, 224), (330, 512, 2880)]


@pytest.mark.sanitize
@on_native(*HALF_DTYPES)
@every_four_bit_config
def test_every_mxfp4_code_is_exact(target, config, record_property):
    record_property("runs", ("mxfp4_extended_moe", "native"))
    for sizes in FOUR_BIT_SIZES:
        check_four_bits(target, BOTH_MXFP4, *sizes, CLAMPED | WEIGHTED, config=config)
    check_every_mxfp4_code_under_every_scale(target, config=config)


@on_native(torch.bfloat16)
def test_mxfp4_with_no_options(target, record_property):
    record_property("runs", ("mxfp4_moe", "native"))
    check_four_bits(target, BOTH_MXFP4, 5, 2880, 576, {})


@pytest.mark.sanitize
@on_native(torch.bfloat16)
@every_four_bit_config
@pytest.mark.parametrize("options", [{}, WEIGHTED | {"limit": 3.0}], ids=["int4_moe", "int4_extended_moe"])
def test_every_int4_code_is_exact(target, config, options, record_property):
    record_property("runs", ("int4_extended_moe" if options else "int4_moe", "native"))
    for kinds in INT4_PAIRS:
        for sizes in FOUR_BIT_SIZES:
            check_four_bits(target, kinds, *sizes, options, config=config)


@on_native(torch.float16)
@pytest.mark.parametrize("tokens", [1, 60])
def test_int4_in_float16(target, tokens):
    check_four_bits(target, INT4_PAIRS[0], tokens, 2880, 576, {})


def random_gpt_oss_layer(target, tokens, experts, size):
    (gate_up, first), (down, second) = [
        MXFP4.random(target, experts, rows, size) for rows in (2 * size, size)
    ]
    routing = torch.rand(tokens, experts, device=GPU).topk(4).indices, target.make(tokens, 4).softmax(-1)
    biases = {"gate_up_bias": target.make(experts, 2 * size), "down_bias": target.make(experts, size)}
    return (target.make(tokens, size), gate_up, down, *routing), (first, second), biases


@on_native(torch.bfloat16)
@pytest.mark.parametrize("tokens", [1, 16, 80, 400])
def test_the_error_is_at_most_that_of_the_dequantised_weights(target, tokens):
    layer, values, biases = random_gpt_oss_layer(target, tokens, 8, 576)
    result = target.run(fv.moe, *layer, **biases, **GPT_OSS)
    arguments = layer[0], *values, *layer[3:], *biases.values()
    assert_as_accurate(result, lambda *given: by_hand(*given, **GPT_OSS), *arguments)


@on_native(torch.bfloat16)
@pytest.mark.parametrize("tokens", [1, 8, 100, 2000])
def test_chained_calls_in_a_graph_give_the_bits_of_a_synchronised_run(target, tokens):
    """Each kernel starts early, and each call's buffers are the last one's."""
    (x, gate_up, down, ids, weights), _, biases = random_gpt_oss_layer(target, tokens, 32, 576)

    def chain(pause):
        hidden = x
        for step in range(50):
            routing = routings[step % 3], weights
            hidden = fv.moe(
                hidden, gate_up, down, *routing, residual=x, backend="native", **biases, **GPT_OSS
            )
            pause()
        return hidden

    routings, graph = [ids, (ids * 5 + 1) % 35, ids % 2], torch.cuda.CUDAGraph()
    chain(lambda: None)
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(3):
        ids.copy_((ids + 7) % 32)
        graph.replay()
        assert result.isfinite().all() and torch.equal(result, chain(torch.cuda.synchronize))
