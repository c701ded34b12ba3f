"""The forms of an argument that torch takes, we take, with the same meaning."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils._pytree import tree_map, tree_map_only

import fused_vendor as fv
from fused_vendor import extras
from fused_vendor.core.op import OPS
from fused_vendor.runtime.dispatch import bind
from fused_vendor.tools import accuracy
from fused_vendor.tools.workloads import tensor_maker
from tests.support import GPU, on_gemm_targets, on_row_targets, on_triton

SDPA = F.scaled_dot_product_attention
devices = pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def assert_same_with_gradients(ours, theirs, *tensors):
    """In float32, against `theirs` in float64."""
    sides = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in tensors]
        result = function(*leaves)
        sides.append([result, *torch.autograd.grad(result.sin().sum(), leaves)])
    assert_close(*sides, check_dtype=False, rtol=1e-4, atol=1e-5)


def assert_means(target, twin, function, *args, **kwargs):
    """The back end keeps the guarantee, and what it is held to is `twin()`, which computes in float64."""
    target.check(function, *args, **kwargs)
    op = OPS[function.__name__]
    assert_close(accuracy.in_fp64(op.reference, sum(bind(op, *args, **kwargs), ())), twin())


# Numbers


@every_op
def test_numpy_scalars_become_the_same_options(op):
    def in_numpy(value):
        return {bool: np.bool_, int: np.int64, float: np.float64}.get(type(value), lambda same: same)(value)

    for sample in op.samples(tensor_maker(torch.float32, "meta")):
        args, kwargs = tree_map(in_numpy, (sample.args, sample.kwargs))
        # Unlike ==, repr tells the types apart.
        assert repr(bind(op, *args, **kwargs)[1]) == repr(bind(op, *sample.args, **sample.kwargs)[1])


X = torch.linspace(-2, 3, 2 * 4 * 8 * 8).sin().view(2, 4, 8, 8)
IDS = torch.tensor([[1], [2]])
TAKE_A_NUMBER = {
    "layer_norm": lambda x, n: fv.layer_norm(x, eps=n),
    "rms_norm": lambda x, n: fv.rms_norm(x, eps=n),
    "add_layer_norm": lambda x, n: fv.add_layer_norm(x, x, eps=n)[0],
    "add_rms_norm": lambda x, n: fv.add_rms_norm(x, x, eps=n)[0],
    "masked_softmax": lambda x, n: fv.masked_softmax(x, scale=n),
    "attention": lambda x, n: fv.attention(x, x, x, scale=n),
    "batch_norm": lambda x, n: extras.batch_norm(x, None, None, training=True, momentum=n, eps=n)[0],
    "ssm_scan": lambda x, n: extras.ssm_scan(x[0], 0.5, n)[0],
    "fusion_gate": lambda x, n: extras.fusion_gate(x, -x, x[:, :1], x[:, :1], n),
    "pack_op_unpack": lambda x, n: extras.pack_op_unpack(x, IDS, 4, n),
}
TAKE_AN_INTEGER = {
    "conv2d": lambda x, n: extras.conv2d(x, x[:, :2, :3, :3], None, n, (n, 1), [n], n),
    "max_pool2d": lambda x, n: extras.max_pool2d(x, (n, 3), n, 1, n),
    "avg_pool2d": lambda x, n: extras.avg_pool2d(x, n, divisor_override=n),
    "tile_pack": lambda x, n: extras.tile_pack(x, IDS, n),
}
TAKERS = TAKE_A_NUMBER | TAKE_AN_INTEGER


@pytest.mark.parametrize("name", TAKERS)
def test_any_type_of_number(name, cold_plans):
    call, is_float = TAKERS[name], name in TAKE_A_NUMBER
    others = [np.float32(2), np.float16(2), torch.tensor(2.0)] if is_float else [torch.tensor(2)]
    for value in [np.int64(2), np.uint8(2), *others]:
        assert torch.equal(call(X, value), call(X, 2))
        leaf = X.clone().requires_grad_()
        assert torch.equal(*[torch.autograd.grad(call(leaf, n).sin().sum(), leaf)[0] for n in (value, 2)])


@pytest.mark.parametrize("name", TAKERS)
def test_a_cached_plan_does_not_let_an_equal_value_of_a_wrong_type_in(name):
    TAKERS[name](X, 2)
    for value in [Fraction(2), complex(2), *[2.0, np.float32(2)] * (name in TAKE_AN_INTEGER)]:
        with pytest.raises(TypeError, match=r"must be (a number|an integer|a tensor or a number)"):
            TAKERS[name](X, value)


def test_a_tensor_as_a_number_is_read_on_every_call_and_gets_no_gradient():
    eps = torch.tensor(1.0)
    fv.layer_norm(X, eps=eps)
    assert torch.equal(fv.layer_norm(X, eps=eps.add_(2)), fv.layer_norm(X, eps=3.0))
    with pytest.raises(TypeError, match=r"^eps must not require grad"):
        fv.layer_norm(X, eps=eps.requires_grad_())


@pytest.mark.parametrize("name", ["layer_norm", "attention", "ssm_scan", "max_pool2d", "avg_pool2d"])
def test_numpy_scalars_under_compile(name):
    call, kind = TAKERS[name], np.float32 if name in TAKE_A_NUMBER else np.int64
    assert_close(compiled(lambda x: call(x, kind(2)))(X), call(X, 2))
    # One from outside is data to the compiler, so it breaks the graph, as with torch's own functions.
    in_pieces = compiled(call, fullgraph=False)
    for value in (2, 3):
        assert_close(in_pieces(X, kind(value)), call(X, value))


def test_a_shape_as_the_window():
    def pool(x):
        return extras.avg_pool2d(x, x.shape[2:]) + extras.max_pool2d(x, x.shape[-1])

    for function in (pool, compiled(pool, dynamic=True)):
        for x in (X, X[..., :6, :6]):
            assert_close(function(x), x.mean((2, 3), keepdim=True) + x.amax((2, 3), keepdim=True))


@on_row_targets()
def test_rms_norm_without_eps_takes_torchs(target):
    x = target.make(5, 64, scale=3e-4)  # small enough for eps to matter
    expected = F.rms_norm(x, [64], eps=None)
    assert_close(target.check(fv.rms_norm, x, eps=None), expected)
    assert_close(target.check(fv.add_rms_norm, x, torch.zeros_like(x), eps=None)[0], expected)


# Other spellings


SPELLINGS = {
    "eps": (lambda x: fv.rms_norm(x * 1e-3, eps=None), lambda x: F.rms_norm(x * 1e-3, [8], eps=2**-23)),
    "max_pool": (
        lambda x: extras.max_pool2d(x, 3, [], 1, 1, False, False),
        lambda x: F.max_pool2d(x, 3, [], 1, 1, False, False),
    ),
    "avg_pool": (
        lambda x: extras.avg_pool2d(x, 3, (), divisor_override=-2),
        lambda x: F.avg_pool2d(x, 3, (), divisor_override=-2),
    ),
    "list": (lambda x: extras.einsum("...ij,...kj", [x, x]), lambda x: x @ x.mT),
    "one_operand": (lambda x: extras.einsum("abii->ba", x), lambda x: torch.einsum("abii->ba", x)),
    "row_bias": (lambda x: fv.linear(x, x[0, 0], x[1, 1, :1]), lambda x: x @ x[0, 0].T + x[1, 1, :1]),
    "full_bias": (lambda x: fv.linear(x, x[0, 0], x[1, 1]), lambda x: x @ x[0, 0].T + x[1, 1]),
    "one_batch": (lambda x: fv.attention(x, x[:1], x[1:]), lambda x: SDPA(x, x[:1], x[1:])),
    "six_dims": (
        lambda x: extras.batch_norm(x.view(2, 4, 2, 2, 4, 4), None, None, training=True)[0],
        lambda x: F.batch_norm(x.view(2, 4, 2, 2, 4, 4), None, None, training=True),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_in_eager_and_compiled(name):
    ours, theirs = SPELLINGS[name]
    x = torch.randn(2, 4, 8, 8)
    assert_same_with_gradients(ours, theirs, x)
    assert_same_with_gradients(compiled(ours, dynamic=False), theirs, x)


@on_triton()
def test_batch_norm_of_six_dimensions(target):
    target.check(extras.batch_norm, target.make(2, 4, 2, 3, 4, 4), None, None, training=True)


def test_an_empty_batch_leaves_the_running_statistics():
    mean, var = torch.rand(2, 3)
    result = extras.batch_norm(torch.ones(0, 3, 4), mean, var, training=True)
    assert_close(result, (torch.ones(0, 3, 4), mean, var))


# Biases and residuals


@on_gemm_targets()
@pytest.mark.parametrize("shape", [(1, 72), (1, 1, 72), (50, 72)], ids=str)
def test_linears_bias_broadcasts(target, shape):
    x, weight, bias = target.make(3, 50, 136), target.make(72, 136, scale=0.15), target.make(*shape)
    assert_means(target, lambda: x.double() @ weight.double().T + bias, fv.linear, x, weight, bias)


@on_triton()
@pytest.mark.parametrize("shape", [(1, 16), (1,), (1, 1), ()], ids=str)
def test_a_bias_equals_its_vector(target, shape):
    x, weight, bias = target.make(5, 16), target.make(16, 16), target.make(*shape)
    calls = [
        (fv.linear, lambda b: (x, weight, b)),
        (fv.gated_linear, lambda b: (x, weight, weight, b, b)),
        (fv.mlp, lambda b: (x, weight, weight, b, b)),
        (fv.bias_act, lambda b: (x, b)),
        (extras.rnn_cell, lambda b: (x, x, weight, weight, b, b)),
        (extras.lstm_cell, lambda b: (x, (x[:, :4], x[:, 4:8]), weight, weight[:, :4], b, b)),
    ]
    for function, arguments in calls:
        options = {"activation": "relu"} if function is fv.bias_act else {}
        results = [target.run(function, *arguments(b), **options) for b in (bias, bias.flatten().expand(16))]
        assert_close(*results, rtol=0, atol=0)


def test_a_bias_for_each_row_is_narrowed_by_autocast_and_never_moves_past_an_activation():
    x, weight, bias = torch.randn(3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert fv.linear(x, weight, bias).dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"^bias must have shape \[8\]"):
        fv.linear(x, weight, bias, activation="relu")
    with pytest.raises(TypeError, match=r"^bias must have dtype float16"):
        fv.linear(x.half(), weight.half(), bias)


@devices
def test_a_residual_with_no_dimensions_does_not_widen_the_result(device):
    x, half = torch.ones(8, 8, device=device).half(), torch.tensor(0.5, device=device)
    for result, plain in [
        (fv.linear(x, x, residual=half), x @ x),
        (fv.mlp(x, x, x, activation=None, residual=half), x @ x @ x),
        (fv.bias_act(x, activation=None, residual=half), x),
        (fv.add_layer_norm(x, half)[1], x),
        (fv.add_rms_norm(x, half)[1], x),
        (extras.conv1d(x, x[..., None], residual=half), x @ x),
    ]:
        assert result.dtype == torch.float16
        assert_close(result, plain + half)


@on_row_targets((torch.bfloat16,))
def test_a_tensor_with_no_dimensions_is_a_row_of_one(target):
    x = target.make()
    assert target.check(fv.log_softmax, x) == 0
    assert target.check(fv.masked_softmax, x) == 1
    assert target.check(fv.masked_softmax, x, x != x) == 0
    if target.backend == "triton":
        target.check(fv.bias_act, x, target.make(), activation="silu", residual=target.make().float())
        assert_same_with_gradients(lambda x: fv.bias_act(x, activation="silu", backend="triton"), F.silu, x)


# Attention

BROADCASTS = {
    "keys": ((3, 2), (1, 2), (1, 2)),
    "only_k": ((3, 2), (1, 1), (3, 2)),
    "queries": ((1, 1), (3, 2), (3, 2)),
    "fewer_dims": ((3, 2), (2,), ()),
    "no_heads": ((3,), (1,), (1,)),
    "no_batch": ((), (), ()),
    "two_batches": ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
    "two_broadcast_batches": ((2, 1, 2), (3, 1), (2, 3, 2)),
}


@on_triton()
@pytest.mark.parametrize("name", BROADCASTS)
def test_attention_broadcasts(target, name):
    of_q, of_k, of_v = BROADCASTS[name]
    q, k, v = target.make(*of_q, 5, 16), target.make(*of_k, 7, 16), target.make(*of_v, 7, 16)
    for mask in (None, target.make(*of_q, 5, 7) > -1):
        twin = partial(SDPA, q.double(), k.double(), v.double(), mask)
        assert_means(target, twin, fv.attention, q, k, v, mask)
        assert_same_with_gradients(partial(fv.attention, mask=mask), partial(SDPA, attn_mask=mask), q, k, v)
        narrow = [each.float() for each in (q, k, v)]
        assert_close(fv.attention(*narrow, mask, backend="torch"), twin().float())


@on_triton()
@pytest.mark.parametrize("queries", [1, 5])
def test_grouped_keys_of_batch_one(target, queries):
    q, (k, v) = target.make(2, 3, 4, queries, 16), target.make(2, 1, 2, 7, 16)
    for query in (q[0], q):
        twin = partial(SDPA, query.double(), k.double(), v.double(), enable_gqa=True)
        assert_means(target, twin, fv.attention, query, k, v)


causal_masks = pytest.mark.parametrize("make_mask", [causal_upper_left, causal_lower_right])
lengths = pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3), (4, 4), (1, 5)])


@on_triton()
@causal_masks
@lengths
@pytest.mark.parametrize("causal", [False, True])
def test_torchs_causal_masks(target, make_mask, queries, keys, causal):
    q, (k, v) = target.make(2, 2, queries, 8), target.make(2, 2, 2, keys, 8)
    mask = make_mask(queries, keys)
    keep = torch.ones(queries, keys, dtype=torch.bool, device=target.device)
    keep = keep.tril(keys - queries if make_mask is causal_lower_right else 0)
    twin = partial(SDPA, attn_mask=keep.tril() if causal else keep)
    assert_means(
        target, lambda: twin(q.double(), k.double(), v.double()), fv.attention, q, k, v, mask, causal=causal
    )
    for backend in ("auto", "torch"):
        ours = partial(fv.attention, mask=mask, causal=causal, backend=backend)
        assert_same_with_gradients(ours, twin, q, k, v)
        assert ours(q, k, v)[:, :, ~keep.any(1)].eq(0).all()


@causal_masks
def test_causal_masks_are_as_in_sdpa_when_compiled_too(make_mask):
    function = compiled(lambda q, k, v, mask: fv.attention(q, k, v, mask))
    for queries, keys in [(3, 5), (5, 3), (4, 4), (2, 7)]:
        q, (k, v), mask = (
            torch.randn(2, 2, queries, 8),
            torch.randn(2, 2, 2, keys, 8),
            make_mask(queries, keys),
        )
        assert_close(fv.attention(q, k, v, mask), SDPA(q, k, v, mask))
        assert_close(function(q, k, v, mask), SDPA(q, k, v, mask))


def test_a_causal_mask_is_refused_where_it_has_no_meaning():
    q, k, mask = torch.ones(2, 3, 5), torch.ones(2, 5, 5), causal_lower_right(3, 5)
    with pytest.raises(ValueError, match=r"^mask must be for 5 queries and 5 keys, got 3 and 5"):
        fv.attention(k, k, k, mask)
    with pytest.raises(TypeError, match=r"^mask must come straight from"):
        fv.attention(q, k, k, mask.clone())
    for call in (
        lambda: fv.masked_softmax(q, mask),
        lambda: fv.attention(mask, k, k),
        lambda: fv.bias_act(q, activation=None, residual=mask),
        lambda: fv.linear(q, k[0], causal_upper_left(1, 5)),
        lambda: fv.linear(q, k[0], out=mask),
    ):
        with pytest.raises(TypeError, match="must be a dense tensor, got a CausalBias"):
            call()


# Tensor subclasses


class Tagged(torch.Tensor):
    """Holds its values, as most subclasses do."""


class Halved(torch.Tensor):
    """Stores half of the weight that it stands for, as a quantised weight stores something else."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return function(*tree_map_only(cls, lambda t: 2 * t.as_subclass(torch.Tensor), args))
        return super().__torch_function__(function, types, args, kwargs)


@devices
def test_a_subclass_that_redefines_torchs_functions_keeps_its_meaning(device):
    x, weight = torch.randn(2, 8, 8, device=device)
    halved = (weight / 2).as_subclass(Halved)
    assert_close(fv.linear(x, halved, activation="relu"), F.linear(x, weight).relu())
    assert_close(fv.gated_linear(x, halved, halved, activation=None), F.linear(x, weight) ** 2)


class Watched(torch.Tensor):
    """Holds its values, and only passes torch's functions on."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


@on_triton()
def test_a_subclass_that_passes_functions_on_works_on_any_back_end(target):
    q, mask = target.make(2, 8, 16), target.make(8, 8) > -1
    for backend in ("auto", "triton"):
        result = fv.attention(q.as_subclass(Watched), q, q, mask.as_subclass(Watched), backend=backend)
        expected = F.scaled_dot_product_attention(q, q, q, mask)
        torch.testing.assert_close(result.as_subclass(torch.Tensor), expected, rtol=2**-6, atol=2**-6)


@on_triton()
def test_a_plain_subclass_still_takes_the_kernels(target):
    x = target.make(8, 8)
    assert torch.equal(target.run(fv.log_softmax, x.as_subclass(Tagged)), target.run(fv.log_softmax, x))


def test_subclasses_under_compile():
    x, weight = torch.randn(2, 8, 8)
    function = compiled(lambda x, weight: fv.linear(x, weight), backend="eager")
    assert torch.allclose(function(x, weight.as_subclass(Tagged)), x @ weight.T)
    function = compiled(lambda x, weight: fv.linear(x, weight), backend="eager", fullgraph=False)
    assert torch.allclose(function(x, (weight / 2).as_subclass(Halved)), x @ weight.T)
