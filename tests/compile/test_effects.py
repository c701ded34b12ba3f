"""Programs whose writes, copies and casts a rewrite could overlook. Each must do what it does in eager."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fused_vendor.patterns import effects
from tests.compile.support import compiled, only_rewritten, reasons, reported, rewritten
from tests.compile.test_patterns import SHAPES
from tests.compile.test_qkv import Given, caching, halves, rotary

SHAPES = SHAPES | {"w3": (16, 16), "mean": (5,), "var": (5,)}
SDPA = F.scaled_dot_product_attention


@torch.library.custom_op("fused_vendor_tests::doubles", mutates_args=("x",))
def doubles(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.compiler.allow_in_graph
def triples(x):
    return x.mul_(3) + 1


def between(write):
    def function(x, square, x2, mean, var):
        product = F.linear(x, square)
        write(x, square, mean, var)
        return product + x2

    return function


WRITES = {
    "a flag by position": lambda x, *_: nn.Hardsigmoid(inplace=True)(x),
    "threshold": lambda x, *_: F.threshold(x, 0.1, 2.0, True),
    "out": lambda x, *_: torch.neg(x, out=x),
    "data": lambda x, *_: x.data.mul_(2),
    "detach": lambda x, *_: x.detach()[0].zero_(),
    "idle dropout's result": lambda x, *_: F.dropout(x, 0.5, False).neg_(),
    "foreach": lambda x, *_: torch._foreach_mul_([x], 2.0),
    "max_norm": lambda x, w, *_: F.embedding(torch.arange(9), w, max_norm=1),
    "statistics": lambda x, w, *_: F.batch_norm(x.mT, w[0], w[1].abs(), training=True),
    "a declared write": lambda x, *_: doubles(x),
    "anyone's code": lambda x, *_: triples(x),
}


def gates_a_changed_copy(x, w, w2):
    x = x.transpose(0, 1)
    y = x.contiguous()
    y[:, 1:] = 0
    return F.silu(F.linear(x, w)) * F.linear(y, w2)


def gates_a_copy_from_before_a_change(x, w, w2):
    x = (x * 2).transpose(0, 1)
    y = x.contiguous()
    x.neg_()
    return F.silu(F.linear(x, w)) * F.linear(y, w2)


def normalises_by_a_changed_copy(x):
    y = x.to(copy=True)
    y[..., :3] = 0
    return x * (y.square().mean(-1, True) + 1e-6).rsqrt()


def activates_through_a_view(x, w):
    h = F.linear(x, w)
    view = h[:]
    return h * view.sigmoid_()


def scales_q_that_is_also_v(q, k):
    q = q * 1
    scaled = q * 0.5
    q.neg_()
    return (scaled @ k[:, :, :5].transpose(2, 3)).softmax(-1) @ scaled


def adds_onto_a_residual_with_a_view(x, w, r):
    total = r * 2
    view = total[0]
    total += F.linear(x, w)
    return view


def returns_two_copies(q, k, v):
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    heads = ((q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2)
    return heads.contiguous(), heads.contiguous()


def attends(q, k, v, step=lambda weights: weights, masked=lambda logits: logits):
    return step(masked(q @ k.mT).softmax(-1)) @ v


def hides_a_row(mask):
    return (mask > 1) | (torch.arange(5) == 2)[:, None]


def formula(function):
    return lambda x, w: function(F.linear(x, w)), ["linear"]


# name: (function, what is rewritten)
PROGRAMS = {
    **{name: (between(write), ["linear"]) for name, write in WRITES.items()},
    "a write elsewhere": (between(lambda x, *_: (x + 1).relu_()), ["linear + residual"]),
    "fixed statistics": (between(lambda x, w, m, v: F.batch_norm(x, m, v.abs())), ["linear + residual"]),
    "random numbers": (lambda x, w, r: F.linear(x, w) + torch.rand_like(r), ["linear + residual"]),
    "a changed copy": (gates_a_changed_copy, ["linear + silu + scale", "linear"]),
    "a changed source": (gates_a_copy_from_before_a_change, ["linear + silu + scale", "linear"]),
    "a norm by a changed copy": (normalises_by_a_changed_copy, []),
    "an activation through a view": (activates_through_a_view, ["linear"]),
    "q is also v": (scales_q_that_is_also_v, ["attention"]),
    "a residual with a view": (adds_onto_a_residual_with_a_view, ["linear + residual"]),
    "two copies": (returns_two_copies, ["attention"]),
    "a small term": (lambda x, w: (F.relu(F.linear(x, w)) + 1e-8).log(), ["linear + relu"]),
    "a factor near 1": formula(lambda h: h * 1.00000001 * h.sigmoid()),
    "a factor near 1 inside": formula(lambda h: h * (h * 1.00000001).sigmoid()),
    "a far tail": formula(lambda h: F.silu(h) + (h - 40).exp()),
    "a small power": formula(lambda h: h * (h + 1e-20 * h**3).sigmoid()),
    "terms that cancel": formula(lambda h: (h + 1e6 - 1e6) * h.sigmoid()),
    "factors that cancel": formula(lambda h: h * 1e-30 * 1e-30 * h.sigmoid() * 1e30 * 1e30),
    "8 digits": (
        lambda x, w: (lambda h: h * 0.5 * (1 + torch.tanh(0.79788456 * h * (1 + 0.044715 * h * h))))(
            F.linear(x, w)
        ),
        ["linear + gelu_tanh"],
    ),
    "silu by exp": (lambda x, w: (lambda h: h / (1 + (-h).exp()))(F.linear(x, w)), ["linear + silu"]),
    "narrowed weights": (lambda q, k, v: attends(q, k, v, lambda w: w.to(torch.float8_e5m2).float()), []),
    "weights in 16 bits": (lambda q, k, v: attends(q, k, v, lambda w: w.bfloat16().float()), []),
    "a narrowed factor": (lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt().bfloat16(), []),
    "a row that is filled": (
        lambda q, k, v, mask: attends(q, k, v, masked=lambda s: s.masked_fill(hides_a_row(mask), -math.inf)),
        ["attention"],
    ),
    "a row with -inf added": (
        lambda q, k, v, mask: attends(
            q, k, v, masked=lambda s: s + mask.where(~hides_a_row(mask), -math.inf)
        ),
        ["attention"],
    ),
    "SDPA's hidden row": (lambda q, k, v, mask: SDPA(q, k, v, ~hides_a_row(mask)), ["attention"]),
    "an empty batch": (
        lambda x, square, g: torch.addmm(g, x[:0].view(-1, 16), square).view(x[:0].shape) + x[:0],
        [],
    ),
    "no keys": (lambda q, k, v: attends(q, k[:, :, :0], v[:, :, :0]), []),
    "an infinite scale": (lambda q, k, v: attends(q, k, v, masked=lambda s: s * math.inf), []),
}


def arguments_of(function):
    torch.manual_seed(0)
    return [torch.randn(SHAPES[name]) for name in inspect.signature(function).parameters]


def sharing(tensors):
    return [[each.untyped_storage() is other.untyped_storage() for each in tensors] for other in tensors]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_what_it_does_in_eager(name, mode):
    function, expected = PROGRAMS[name]
    ours, outcomes = only_rewritten(function)
    found = []
    for each in (ours, function):
        with mode():
            given = arguments_of(function)
            result = each(*given)
        found.append([*(result if isinstance(result, tuple) else [result]), *given, torch.rand(1)])
    torch.testing.assert_close(*found, rtol=2e-5, atol=2e-5, equal_nan=True, check_stride=True)
    assert sharing(found[0]) == sharing(found[1])
    assert sorted(rewritten(outcomes).elements()) == sorted(expected), outcomes


def test_inputs_may_share_memory_in_a_later_call():
    def function(x, square, x2):
        product = F.linear(x, square)
        x2.mul_(2)
        return product.relu()

    ours, (x, square, x2) = only_rewritten(function)[0], arguments_of(function)
    ours(x, square, x2)
    expected = F.linear(x, square).relu()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(ours(x, square, x[:]), expected)


@torch.no_grad()
def test_autocast_rounds_sdpas_mask():
    def function(q, k, v, mask):
        return SDPA(q, k, v, mask.masked_fill(hides_a_row(mask), torch.finfo(torch.float32).min))

    (ours, outcomes), given = only_rewritten(function), arguments_of(function)
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours(*given), function(*given), rtol=0.03, atol=0.03)
    assert rewritten(outcomes) == {"attention": 1}


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("dtype", "hiding"),
    [(torch.float16, -65504), (torch.bfloat16, -1e4), (torch.bfloat16, -3e38), (torch.float16, -30)],
)
def test_a_16_bit_mask_that_hides_a_whole_row_may_round_its_logits_away(dtype, hiding, needs_grad):
    def function(q, k, v, mask):
        return attends(q, k, v, masked=lambda logits: logits * 0.25 + hides_a_row(mask).to(dtype) * hiding)

    ours, outcomes = only_rewritten(function)
    given = [each.to(dtype).requires_grad_(needs_grad) for each in arguments_of(function)]
    torch.testing.assert_close(ours(*given), function(*given), rtol=0.03, atol=0.03)
    assert rewritten(outcomes)["attention"] == (not needs_grad)


def splits_three_products(x, square):
    return [F.linear(x.bfloat16(), square * each).view(2, 5, 2, 8) for each in (1, 2, 3)]


@torch.no_grad()
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.linear(x.bfloat16(), w, b).relu(),
        lambda x, w, b: F.linear(x.long(), w, b).relu(),
        lambda rows, wt, b: torch.addmm(b.bfloat16(), rows, wt).relu(),
        lambda x, w, w2: F.silu(F.linear(x.half(), w)) * F.linear(x.half(), w2),
        splits_three_products,
        lambda q, k: F.conv2d(q.byte(), k[..., :2, :2], stride=2),
        lambda x, g, g2: F.layer_norm(x.bfloat16().float(), (16,), g.bfloat16(), g2.bfloat16()).bfloat16(),
        lambda x, g, g2: F.layer_norm(x.bfloat16(), (16,), g, g2.bfloat16()),
    ],
)
def test_unlike_dtypes_are_still_an_error(function):
    for each in (function, only_rewritten(function)[0]):
        with pytest.raises(RuntimeError, match="type"):
            each(*arguments_of(function))


def test_a_residual_may_change_before_the_backward_pass():
    def function(x, w, r):
        total = F.linear(x, w) + (residual := r * 2)
        return total * residual.neg_().clone()

    def gradient(each):
        x, w, r = arguments_of(function)
        return torch.autograd.grad(each(x.requires_grad_(), w, r).sum(), x)

    torch.testing.assert_close(gradient(only_rewritten(function)[0]), gradient(function))


def returns_its_residual(x, w, r):
    return F.linear(x, w) + (residual := r * 2), residual


@pytest.mark.parametrize(
    ("function", "trained", "written"),
    [
        (lambda x, w: F.linear(x.transpose(0, 1), w).relu(), "w", "x"),
        (lambda x, w: F.linear(x, w).relu(), "w", "w"),
        (lambda x, w, b: F.linear(x, w, b).relu(), "w", "b"),
        (lambda x, w, r: F.linear(x, w) + r, "w", "r"),
        (lambda x, w, r: F.linear(x, w) + r, "r", "x"),
        (returns_its_residual, "w", "result"),
        (lambda x, g: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * g, "g", "x"),
        (lambda q, k, v, mask: attends(q, k, v, masked=lambda s: s + mask), "q", "mask"),
        (lambda q, k, v: attends(q * 0.5, k, v), "k", "q"),
    ],
)
def test_the_caller_may_overwrite_what_torch_does_not_keep_for_gradients(function, trained, written):
    def gradient(each):
        given = dict(zip(inspect.signature(function).parameters, arguments_of(function), strict=True))
        given[trained].requires_grad_()
        result = each(**given)
        if written == "result":
            result, given["result"] = result
        given[written].detach().neg_()
        return torch.autograd.grad(result.sin().sum(), given[trained])

    ours, outcomes = only_rewritten(function)
    torch.testing.assert_close(gradient(ours), gradient(function), rtol=1e-4, atol=1e-4)
    assert rewritten(outcomes) and not reasons(outcomes)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_whose_number_depends_on_data():
    def function(rows, square):
        rows = rows[rows[:, 0] > 0]
        first = F.linear(rows, square).relu()
        second = F.linear(rows, square)
        F.hardswish(rows, True)
        return first + second.relu()

    (ours, outcomes), (rows, square) = only_rewritten(function), arguments_of(function)
    for each in (rows, -rows.abs()):
        torch.testing.assert_close(ours(each, square), function(each, square))
    assert rewritten(outcomes)["linear + relu"] == 1


def check_with_caches(function, expected, prepare=lambda t: None, **settings):
    ours, outcomes = only_rewritten(function, **settings)
    given, plain = Given(), Given()
    prepare(given), prepare(plain)
    torch.testing.assert_close(
        (ours(given), vars(given)), (function(plain), vars(plain)), rtol=1e-4, atol=1e-4, check_stride=True
    )
    assert expected in rewritten(outcomes), outcomes
    return ours, outcomes


def test_a_result_needs_a_gradient_only_if_it_did():
    given = Given()
    given.v.requires_grad_()
    assert [each.requires_grad for each in only_rewritten(Given.heads)[0](given)] == [False, False, True]


def test_our_own_ops_writes_count():
    def function(t):
        old = F.linear(t.values[:, :, :4], t.q[:8, :8])
        return old + caching(t)[0]

    check_with_caches(function, "qkv + rotary + cache")


def test_caches_of_two_lengths_are_left_to_torch():
    def lengthen(t):
        t.values = torch.zeros(2, 4, 11, 8)

    _, outcomes = check_with_caches(caching, "qkv + rotary", lengthen)
    assert "our op does not take it: v_cache" in reasons(outcomes)


def test_caches_may_overlap_in_a_later_call(monkeypatch):
    ours, _ = check_with_caches(caching, "qkv + rotary + cache")
    given, plain = Given(), Given()
    given.values, plain.values = given.keys[:], plain.keys[:]
    monkeypatch.delattr("fused_vendor.runtime.plan_cache.run")  # no kernel may be asked
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(ours(given), caching(plain), rtol=1e-4, atol=1e-4)


def test_a_changed_copy_of_a_table_is_another_table():
    def function(t):
        (q, k, v), cos = t.heads(), t.cos.to(copy=True)
        cos[0] = 0
        return rotary(t, q), k * cos + halves(k) * t.sin, v

    check_with_caches(function, "qkv")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_range_of_a_packed_product_keeps_its_strides(dynamic):
    def function(t):
        ranges = F.linear(t.x, t.q).chunk(3, -1)
        q, k, v = [each.view(*t.x.shape[:2], 4, 8).transpose(1, 2) for each in ranges]
        return F.rms_norm(q, (8,), t.g), F.rms_norm(k, (8,), t.g), v

    def pack(t):
        t.q = nn.Parameter(torch.cat([t.q, t.k, t.v]), requires_grad=False)
        t.g = nn.Parameter(t.g, requires_grad=False)

    check_with_caches(function, "qkv + rms_norm", pack, dynamic=dynamic)


@torch.no_grad()
@pytest.mark.parametrize(
    "name", ["a flag by position", "a changed copy", "a row that is filled", "an empty batch"]
)
def test_inductor_takes_the_result(name):
    function, _ = PROGRAMS[name]
    found = [each(*arguments_of(function)) for each in (compiled(function), function)]
    torch.testing.assert_close(*found, rtol=2e-5, atol=2e-5, equal_nan=True)


def reads_under_autocast(x):
    with torch.autocast("cpu"):
        return (x @ x.mT).relu_()


@pytest.mark.parametrize(
    ("function", "writes"),
    [
        (reads_under_autocast, False),
        (lambda x: x.nonzero().add_(1), False),
        (lambda x: x.view(-1)[3:].zero_(), True),
        (triples, True),
    ],
)
def test_writes_to_inputs_are_told(function, writes):
    found = []

    def look(module, _):
        found.append(effects.writes_to_inputs(module.graph))
        return module

    torch.compile(lambda x: function(x), backend=look, fullgraph=True)(torch.randn(3, 4))
    assert found == [writes]


def test_asking_for_a_gpus_capability_is_no_barrier():
    """transformers' experts ask on a GPU, and Dynamo keeps the call in the graph."""
    question = torch.fx.Graph().call_function(torch.cuda.get_device_capability, (torch.device("cuda", 0),))
    question.meta["example_value"] = (9, 0)
    assert effects.effect_of(question) == type(effects.effect_of(question))()


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, torch.func.jacrev, torch.func.jacfwd, lambda f: torch.func.grad(lambda x: f(x).sum())],
    ids=["vmap", "jacrev", "jacfwd", "grad"],
)
def test_a_graph_with_a_transform_is_left(transform):
    weight, x = torch.randn(16, 16), torch.randn(4, 16)

    def function(x):
        return transform(lambda rows: F.gelu(F.linear(rows.sin(), weight)).sort().values)(x)

    with reported() as outcomes:
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert not rewritten(outcomes) and "torch.func" in reasons(outcomes)
