"""The native dense and q/k/v kernels on 4-bit weights. The emulator gets a few builds, and a GPU gets all."""

import contextlib
import itertools
import re
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import fused_vendor as fv
from fused_vendor import build
from fused_vendor.backends.native import four_bit_configs
from fused_vendor.backends.native.four_bit_configs import CONFIGS, Layer
from fused_vendor.core.op import operators
from fused_vendor.runtime import plan_cache
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from tests.build.machine_code import clashes, early_releases, kernels_of
from tests.emulator import SCHEDULES, emulated
from tests.four_bit.support import ACT_ORDER, INT4, KINDS, MXFP4, Kind, assert_as_accurate, of_kinds
from tests.four_bit.test_qkv import call_of, steps_of
from tests.support import GPU, H100, HALF_DTYPES, RESTRIDES, Target
from tests.test_private_ops import with_caches

BF16, FP16 = torch.bfloat16, torch.float16
SMALL_GROUPS = Kind("int4", 32, zeros=True)
TILES = tuple(dict.fromkeys(each.tile for each in CONFIGS.values()))
K = 832  # it ends inside a step, a turn and a group of 128


@dataclass(frozen=True)
class Build:
    """One library, and where it runs."""

    form: str
    tile: str
    kind: Kind
    dtype: torch.dtype
    scale_dtype: torch.dtype = FP16
    device: str = "cpu"

    def __str__(self):
        words = self.form, self.tile, self.kind, self.dtype, self.scale_dtype, self.device
        return "-".join(map(str, words)).replace("torch.", "")

    @property
    def target(self):
        return Target("native", self.device, self.dtype)

    @property
    def rows(self):
        """A whole tile and a part of one."""
        return int(re.search(r"\d+", self.tile)[0]) + 3

    def weight(self, n, k=K):
        """Its first 16 rows have each code in each column, and each zero point in each group."""
        codes, (like, _) = torch.randint(16, (n, k)), self.kind.random(Target("", "cpu", FP16), n, k)
        codes[:16] = (torch.arange(16)[:, None] + codes[0]) % 16
        zeros, scale = like.zeros, like.scale
        if self.kind.zeros:
            zeros[:16] = (torch.arange(16)[:, None] + torch.arange(zeros.shape[1])) % 16
        if self.kind.format == "int4":
            scale = (scale * (1 + torch.rand(scale.shape) / 64)).to(self.scale_dtype)
        return self.kind.weight(self.target, codes, scale, zeros)

    def runs(self):
        """Yields each configuration. The emulator takes its schedules in turn, and has few SMs."""
        names = [name for name, each in CONFIGS.items() if each.tile == self.tile and each.splits <= 4]
        if self.device != "cpu":
            yield from names
            return
        for name, schedule in zip(itertools.cycle(names[::2]), SCHEDULES):
            with emulated(sm_count=2, schedule=schedule):
                yield name

    def place(self):
        return emulated(sm_count=2) if self.device == "cpu" else contextlib.nullcontext()


EMULATED = (
    Build("linear", "streaming_16x128", INT4, BF16, BF16),
    Build("linear", "streaming_16x64", SMALL_GROUPS, FP16),
    Build("linear", "tiled_128x256", SMALL_GROUPS, BF16),
    Build("gated_linear", "streaming_16x128", MXFP4, BF16),
    Build("gated_linear", "streaming_64x128", ACT_ORDER, FP16, BF16),
    Build("gated_linear", "tiled_128x256", MXFP4, BF16),
    Build("qkv", "tiled_128x256", SMALL_GROUPS, FP16),
    Build("qkv", "streaming_32x128", ACT_ORDER, BF16, torch.float32),
)


def builds_of(*forms):
    on_gpu = [
        Build(form, tile, kind, dtype, dtype if kind == INT4 else FP16, GPU)
        for form, tile, kind, dtype in itertools.product(forms, TILES, KINDS, HALF_DTYPES)
        if form == "linear" or not (tile.endswith("x64") or (kind.order and "tiled" in tile))
        if form != "qkv" or (kind in (INT4, ACT_ORDER, MXFP4) and dtype == BF16)
    ]
    on_gpu += [replace(each, device=GPU) for each in EMULATED if each.form in forms]
    marks = [(each, pytest.mark.compile) for each in EMULATED if each.form in forms]
    marks += [(each, pytest.mark.gpu) for each in dict.fromkeys(on_gpu)]
    return pytest.mark.parametrize("case", [pytest.param(c, id=str(c), marks=mark) for c, mark in marks])


def picking(case):
    """Each row of x picks one column, so the result is the weight. On a GPU every column is picked."""
    columns = torch.arange(K) if case.device != "cpu" else torch.linspace(0, K - 1, case.rows).long()
    return torch.eye(K, dtype=case.dtype)[columns].to(case.device), columns


@pytest.mark.sanitize
@builds_of("linear")
def test_every_weight_is_its_exact_value_rounded_once(case):
    (x, columns), (weight, values) = picking(case), case.weight(264)
    for config in case.runs():
        out = case.target.full((len(x) + 1, 272), torch.nan)
        case.target.run(fv.linear, x, weight, out=out[:-1, :264], config=config)
        assert torch.equal(out[:-1, :264], values.T[columns].float().to(case.dtype)), config
        assert out[-1].isnan().all() and out[:, 264:].isnan().all()


@pytest.mark.sanitize
@builds_of("gated_linear")
def test_both_weights_of_a_gate_are_exact(case):
    (x, columns), ((gate, up), values) = picking(case), zip(case.weight(136), case.weight(136), strict=True)
    scales_sums = "_16x" in case.tile  # and so never rounds a weight
    gates, ups = [each.T[columns].float().to(torch.float32 if scales_sums else case.dtype) for each in values]
    for config in case.runs():
        result = case.target.run(fv.gated_linear, x, gate, up, activation=None, config=config)
        assert torch.equal(result, (gates * ups).to(case.dtype)), config


def check(case, config, function, *args, **kwargs):
    op = operators()[f"{case.kind.format}_{function.__name__}"]
    tensors, options = bind(op, *args, **kwargs)
    (yardstick,) = accuracy.yardsticks(op.reference, (*tensors, *options))
    assert not yardstick.violation(case.target.run(function, *args, config=config, **kwargs)), config


@pytest.mark.sanitize
@builds_of("linear", "gated_linear")
def test_the_epilogues(case, record_property):
    if case.device == GPU:
        record_property("runs", (f"{case.kind.format}_{case.form}", "native"))
    make, n = case.target.make, 328
    x, (weight, _), (up, _) = make(2, case.rows // 2 + 1, K), case.weight(n), case.weight(n)
    for config in case.runs():
        if case.form == "gated_linear":
            check(case, config, fv.gated_linear, x, weight, up, make(n), make(2 * n)[::2])
            continue
        residual = make(*x.shape[:2], n)
        steps = {"activation": "gelu", "output_scale": make(n), "residual": residual, "out": residual}
        check(case, config, fv.linear, x, weight, make(n), **steps)
        if "streaming" in config:
            steps = {"output_scale": make(2, 1, 17), "residual": make(x.shape[1], 17).float()}
            check(case, config, fv.linear, x, case.weight(17)[0], **steps)


@pytest.mark.gpu
@of_kinds(INT4, MXFP4)
def test_an_mlp(kind, record_property):
    record_property("runs", (f"{kind.format}_mlp", "native"))
    case = replace(EMULATED[0], kind=kind, device=GPU)
    x, (first, _), (second, _) = case.target.make(5, K), case.weight(256), case.weight(K, 256)
    check(case, None, fv.mlp, x, first, second, residual=x)


def qkv_call(case, length):
    size, position = (64, torch.arange(length) * 7 % 200) if case.kind.order else (128, torch.tensor(4))
    weights = [case.weight(heads * size)[0] for heads in (3, 1, 1)]
    x, steps = case.target.make(2, length, K), steps_of(case.target, 2, length, size, position, slots=200)
    steps |= {name: steps[name].float() for name in ("cos", "sin")}
    return call_of(x, weights, size, 1e-6, case.kind.order, **steps)


@pytest.mark.sanitize
@builds_of("qkv")
def test_the_steps_on_heads(case):
    op, arguments = qkv_call(case, case.rows // 2 + 1)
    yardsticks = accuracy.yardsticks(with_caches(op, op.reference), arguments)
    for config in case.runs():
        run = with_caches(op, lambda *given, config=config: op.call(*given, backend="native", config=config))
        violations = [each.violation(got) for each, got in zip(yardsticks, run(*arguments), strict=True)]
        assert not any(violations), (config, violations)


@pytest.mark.thorough
@builds_of("linear", "gated_linear", "qkv")
def test_products_run_undisturbed_and_nothing_spills(case):
    if case.form == "qkv":
        op, arguments = qkv_call(case, 2)
        problem = op.describe(H100, arguments[:-4], arguments[-4:])
    else:
        op, weights = operators()[f"{case.kind.format}_{case.form}"], [case.weight(16)[0]] * 2
        problem = op.describe(H100, *bind(op, case.target.make(2, K), *weights[: len(op.weight_names)]))
    config = next(name for name, each in CONFIGS.items() if each.tile == case.tile)
    (library,) = build.ensure(op.implementation("native").builds(problem, config))
    log = library.with_suffix(".log").read_text()
    assert not re.search(r"C75\d\d", log), log
    # With zero points and small groups, the tile of 16 tokens reloads an address or two in each step.
    allowed = 16 if "_16x" in case.tile and case.kind.zeros else 0
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= allowed, log
    (code,) = kernels_of(library)
    assert any("MMA" in each.name for each in code.values())
    assert not clashes(code) and not early_releases(code)


SMALLEST = EMULATED[0]
anywhere = pytest.mark.parametrize(
    "case",
    [
        pytest.param(SMALLEST, id="emulated", marks=pytest.mark.compile),
        pytest.param(replace(SMALLEST, device=GPU), id="gpu", marks=pytest.mark.gpu),
    ],
)


@anywhere
@pytest.mark.parametrize("group", [128, None])
def test_scales_of_0_or_subnormal_at_any_strides(case, group):
    scale = torch.tensor([0, 2.0**-133, 3 * 2.0**-130, 0.01]).to(BF16).repeat(6)[:, None]
    scale = RESTRIDES["transposed"](scale * torch.arange(1, 8 if group else 2))
    weight, values = Kind("int4", group).weight(case.target, torch.randint(16, (24, K)), scale)
    x, columns = picking(replace(case, tile="13"))
    with case.place():
        result = case.target.run(fv.linear, x * 2.0**60, weight, config="streaming_16x128_k1")
    assert torch.equal(result, values.T[columns].float().to(BF16) * 2.0**60)


@anywhere
@pytest.mark.usefixtures("cold_plans")
def test_a_plan_serves_other_row_counts_and_an_infinity_stays_in_its_row(case, monkeypatch):
    weight, values = case.weight(40, 96)
    with case.place():
        for rows in (3, 7):
            x = case.target.make(rows, 96)
            x[1, 70] = torch.inf
            result = fv.linear(x, weight, backend="native")
            assert not result[1].isfinite().any()
            assert_as_accurate(result[2:], F.linear, x[2:], values)
            monkeypatch.setattr(plan_cache, "make_plan", None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@of_kinds()
def test_real_layers_are_as_accurate_as_linear_on_the_dequantised_weight(kind, dtype):
    target = Target("native", GPU, dtype)
    for m, n, k in [(1, 4096, 4096), (17, 2880, 2880), (300, 1536, 576), (4099, 5000, 2880), (5, 512, 14336)]:
        x, (weight, values) = target.make(m, k), kind.random(target, n, k)
        for rows in (x, x.abs()):
            assert_as_accurate(result := target.run(fv.linear, rows, weight), F.linear, rows, values)
            assert torch.equal(result, target.run(fv.linear, rows, weight))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda w: replace(w, data=RESTRIDES["odd_rows"](w.data)), "unaligned"),
        (lambda w: replace(w, zeros=RESTRIDES["stepped"](w.zeros)), "unsupported_strides"),
        (lambda w: replace(w, scale=w.scale.float()), "unsupported_operand"),
    ],
)
def test_what_the_kernels_cannot_read_is_declined(change, reason):
    target, op = Target("native", "cpu", BF16), operators()["int4_gated_linear"]
    weight, _ = SMALL_GROUPS.random(target, 16, 128)
    declines = [
        op.implementation("native").decline(op.describe(H100, *bind(op, target.make(2, 128), weight, up)))
        for up in (weight, change(weight))
    ]
    assert declines[0] is None and declines[1].reason == reason


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (4096, 14336), (896, 896), (2880, 2880)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_choice_fills_the_gpu_and_pads_few_tokens(n, k, has_residual):
    layer = Layer(H100.sm_count, -(-n // 128), -(-k // 256), False, True, True, has_residual)
    for m in (1, 16, 17, 64, 128, 300, 1024, 16384):
        chosen = CONFIGS[four_bit_configs.ranked(layer, m)[0]]
        blocks = -(-m // chosen.tokens) * -(-n // (chosen.panels * chosen.rows)) * chosen.splits
        assert blocks >= min(H100.sm_count, layer.panels * layer.steps) / 2.1, (m, chosen)
        assert chosen.tokens <= max(16, 2 * m) and (m < 16384 or chosen.panels == 2), (m, chosen)
