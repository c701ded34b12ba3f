"""What `moe` computes, for every configuration and for awkward routing."""

import re
from dataclasses import replace

import pytest
import torch

import fused_vendor as fv
from fused_vendor.backends.native.moe_configs import COPIES_FROM_INNER, MANY_ROWS
from fused_vendor.backends.triton import launch, moe
from fused_vendor.backends.triton.calls import Descriptor
from fused_vendor.backends.triton.moe_configs import CONFIGS, ONE_TOKEN, Config
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.ops.moe import MOE
from tests.moe.layers import assert_exact, exact_with_relu, integer_layer, random_layer
from tests.support import GPU, H100, HALF_DTYPES, ROOT, Target, on_our_kernels, on_triton, targets

pytestmark = pytest.mark.usefixtures("poisoned")
# The torch back end has one form for the CPU and one for GPUs.
on_every_back_end = pytest.mark.parametrize(
    "target",
    [
        *targets(["native", "triton", "torch"], [torch.bfloat16]),
        pytest.param(Target("torch", "cpu", torch.float16), id="cpu"),
    ],
)


@pytest.fixture
def tma_in_the_interpreter(monkeypatch):
    """The interpreter takes descriptors too, so it can run what is otherwise only offered on Hopper."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    real_bind, real_suits = launch.bind, Config.suits

    def bind(call, device):
        run = real_bind(call, device)

        def described(tensor, form):
            if not isinstance(form, Descriptor) or tensor.is_cuda:
                return tensor
            return TensorDescriptor(tensor, [*form.shape], [*form.strides], [*form.block])

        return lambda *tensors: run(*map(described, tensors, call.tensors))

    monkeypatch.setattr(launch, "bind", bind)
    monkeypatch.setattr(
        Config, "suits", lambda self, problem: real_suits(self, replace(problem, device=H100))
    )


def configurations():
    """The interpreter is slow, and cannot tell warps or stages apart, so it takes one of each kind."""
    plain = {name: each for name, each in CONFIGS.items() if each.loads != "packed"}  # those are for 4 bits
    kinds = {(each.loads, each.down is None): name for name, each in plain.items()}.values()
    for name in plain:
        for target in targets(["triton"], [torch.bfloat16], interpreted=name in kinds):
            yield pytest.param(*target.values, name, id=f"{target.id}-{name}", marks=target.marks)


@pytest.mark.sanitize
@pytest.mark.parametrize(("target", "config"), list(configurations()))
def test_exact_integers_in_every_configuration(target, config, tma_in_the_interpreter):
    """Each product has several ragged tiles of columns, and the second expert has several of rows."""
    chosen = CONFIGS[config]
    width = chosen.down.cols + 8 if chosen.down else 24
    ids = torch.tensor([[1, 2], [0, 1], [1, -1]] + [[1, 1]] * max(14, chosen.rows // 2))
    if chosen.down is None:
        ids = ids[:3]
    assert_exact(target, integer_layer(target, ids, 3, width, chosen.up.cols // 2 + 8), config=config)


@on_our_kernels(HALF_DTYPES, interpreted=False)
@pytest.mark.parametrize(("width", "inner"), [(1024, 768), (520, 1160), (107, 105)])
@pytest.mark.parametrize("tokens", [1, 4, 5, 128, 129, 3000])
def test_exact_integers_at_each_size_every_time(target, tokens, width, inner):
    layer = integer_layer(target, (torch.rand(tokens, 8) ** 3 * 17).long(), 16, width, inner)
    if target.backend == "native" and width % 8:
        target.check_or_decline({"native": "unaligned"}, fv.moe, *layer)
        return
    for config in target.configs(fv.moe, *layer):
        for _ in range(3):
            assert_exact(target, layer, config=config)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [(1, 0, 33), (0, 0, 32), (200, 1500, 65)])
def test_two_blocks_that_share_their_rows(rows):
    """Both products have an even number of tiles across. With up to 32 rows, one block loads them all."""
    target = Target("native", GPU, torch.bfloat16)
    ids = torch.arange(4).repeat_interleave(torch.tensor([*rows, 40])).view(-1, 1)
    layer = integer_layer(target, ids, 3, 264, COPIES_FROM_INNER + 136)
    assert_exact(target, layer, config=MANY_ROWS.name)
    layer[3].fill_(-1)
    assert not target.run(fv.moe, *layer, config=MANY_ROWS.name).any()


ROUTINGS = {
    "one token": ([[3, 0, 2]], 4),
    "one token, the same expert twice": ([[1, 1, 0]], 2),
    "one token with eleven choices": ([[*range(9), 12, 0]], 10),
    "an expert with no tokens": ([[0, 3], [3, 2], [2, 0]], 5),
    "all tokens on one expert": ([[2]] * 32, 3),
    "all tokens on one expert, sorted": ([[2, 2]] * 70, 3),
    "512 experts": ([[511, 0], [256, 511]], 512),
    "512 experts, sorted": ([[511, 0, 37], [256, 511, 512]] * 6, 512),
}


@pytest.mark.sanitize
@on_every_back_end
@pytest.mark.parametrize("routing", ROUTINGS)
def test_awkward_routing(target, routing):
    ids, experts = ROUTINGS[routing]
    dtype = torch.int32 if len(ids) % 2 else torch.int64
    assert_exact(target, integer_layer(target, torch.tensor(ids, dtype=dtype), experts, 16, 16))


@pytest.mark.sanitize
@on_every_back_end
@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_an_id_that_names_no_expert_adds_zero_whatever_its_weight(target, tokens):
    strays = [-1, 3, 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]
    layer = integer_layer(target, [[1, *strays, 0]] * tokens, 3, 16, 16)
    layer[4][:, 1:-1], layer[4][:, 0] = torch.nan, 1
    assert_exact(target, layer)
    layer[3][:, 0] = layer[3][:, -1] = 3
    residual = target.make(tokens, 16)
    assert torch.equal(target.run(fv.moe, *layer, residual=residual), residual)


@on_every_back_end
@pytest.mark.parametrize("tokens", [3, 20])
def test_nan_stays_with_its_own_token_or_expert(target, tokens):
    layer = x, gate_up, down, ids, _ = integer_layer(target, [[0, 1]] * tokens, 4, 16, 16)
    ids[1, 0] = 2
    expected = exact_with_relu(*layer)
    x[0, 5] = gate_up[2:] = down[3] = expected[:2] = torch.nan
    result = target.run(fv.moe, *layer, activation="relu")
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=0, equal_nan=True)


@on_every_back_end
@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "width", "inner"])
def test_a_size_of_zero(target, empty):
    sizes = {"tokens": 3, "top_k": 2, "experts": 2, "width": 8, "inner": 8} | {empty: 0}
    tokens, top_k, *others = sizes.values()
    layer = random_layer(target, torch.zeros(tokens, top_k, dtype=torch.long), *others)
    residual = target.make(tokens, sizes["width"])
    if target.backend == "native" and empty in ("top_k", "experts", "inner"):
        target.check_or_decline({"native": "empty_reduction"}, fv.moe, *layer)
        return
    assert torch.equal(target.run(fv.moe, *layer, residual=residual), residual)
    assert torch.equal(target.run(fv.moe, *layer), torch.zeros_like(residual))


@on_our_kernels()
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(target, activation):
    target.check(fv.moe, *random_layer(target, [[0]] * 12, 1), activation=activation)


@on_our_kernels()
def test_the_forms_of_the_residual_and_the_tokens(target):
    layer = random_layer(target, torch.zeros(2, 6, 1, dtype=torch.long), 1, 24, 16)
    for residual in (
        target.make(2, 6, 24).float(),
        target.make(2, 1, 24),
        target.make(24),
        target.make().float(),
    ):
        target.check(fv.moe, *layer, residual=residual)
    x, gate_up, down, ids, weights = layer
    target.check(fv.moe, x[0, 0], gate_up, down, ids[0, 0], weights[0, 0].float())


@on_triton((torch.bfloat16, torch.float32))
@pytest.mark.parametrize("config", [None, ONE_TOKEN.name])
def test_weights_that_are_stored_transposed(target, config):
    x, *weights, ids, shares = random_layer(target, [[0, 1], [1, 1]], 2, 24, 136)
    target.check(fv.moe, x, *[each.mT.contiguous().mT for each in weights], ids, shares, config=config)


@pytest.mark.sanitize
@pytest.mark.parametrize("target", targets(["native"], [torch.bfloat16]))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [3, 330])
def test_exact_integers_in_every_native_configuration(target, transposed, tokens):
    x, *weights, ids, shares = integer_layer(target, (torch.rand(tokens, 2) ** 2 * 4).long(), 3, 264, 200)
    layer = x, *[each.mT.contiguous().mT if transposed else each for each in weights], ids, shares
    for config in target.configs(fv.moe, *layer):
        assert_exact(target, layer, config=config)


@pytest.mark.sanitize
@pytest.mark.parametrize("target", targets(["native"], HALF_DTYPES))
@pytest.mark.parametrize("tokens", [3, 300])
def test_wide_experts_whose_tokens_are_copied_first(target, tokens):
    x, *rest = random_layer(target, torch.randint(4, (tokens, 2)), 3, 264, COPIES_FROM_INNER)
    spaced = x.new_empty(tokens, 272)[:, :264].copy_(x)
    target.check(fv.moe, spaced, *rest, config=MANY_ROWS.name)


@on_our_kernels()
def test_a_pinned_configuration_gives_a_token_the_same_bits_in_any_batch(target):
    x, gate_up, down, ids, weights = random_layer(target, torch.randint(2, (24, 2)), 2, 24, 16)
    config = target.configs(fv.moe, x, gate_up, down, ids, weights)[0]
    whole = target.run(fv.moe, x, gate_up, down, ids, weights, config=config)
    assert torch.equal(
        target.run(fv.moe, x[-3:], gate_up, down, ids[-3:], weights[-3:], config=config), whole[-3:]
    )


@on_triton()
def test_one_plan_serves_new_token_counts(target, monkeypatch):
    x, gate_up, down, ids, weights = integer_layer(target, torch.randint(2, (200, 1)), 2, 16, 16)
    prepared, real = [], moe.TritonMoe.prepare
    monkeypatch.setattr(
        moe.TritonMoe, "prepare", lambda *given: prepared.append(given[1].tokens) or real(*given)
    )
    for tokens in (5, 9, 17, 70, 200, 129):
        assert_exact(target, (x[:tokens], gate_up, down, ids[:tokens], weights[:tokens]))
    assert prepared == [5, 17, 70]


def test_the_reference_is_the_formula():
    layer = integer_layer(Target("torch", "cpu", torch.float64), torch.randint(-1, 6, (30, 3)), 5)
    assert torch.equal(MOE.reference(*layer, None, "relu"), exact_with_relu(*layer))


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
def test_autocast_narrows_the_experts_and_keeps_an_fp32_residual(device):
    x, gate_up, down, ids, weights = random_layer(Target("auto", device, torch.float32), [[0, 1]] * 4, 2)
    with torch.autocast(device, torch.bfloat16):
        result = fv.moe(x, gate_up, down, ids, weights, residual=x)
    assert torch.equal(
        result, fv.moe(x.bfloat16(), gate_up.bfloat16(), down.bfloat16(), ids, weights, residual=x)
    )


X, GATE_UP, DOWN = torch.zeros(5, 8), torch.zeros(3, 12, 8), torch.zeros(3, 8, 6)
IDS, WEIGHTS = torch.zeros(5, 2, dtype=torch.long), torch.zeros(5, 2)
MISTAKES = {
    "gate_up must have shape [E, 2I, 8], got [3, 8, 12]": {"gate_up": GATE_UP.mT},
    "gate_up must have shape [E, 2I, 8], got [3, 11, 8]": {"gate_up": GATE_UP[:, 1:]},
    "gate_up must have shape [E, 2I, 8], got [12, 8]": {"gate_up": GATE_UP[0]},
    "gate_up must have dtype float32, got float16": {"gate_up": GATE_UP.half()},
    "down must have shape [3, 8, 6], got [3, 6, 8]": {"down": DOWN.mT},
    "down must have shape [3, 8, 6], got [2, 8, 6]": {"down": DOWN[1:]},
    "expert_ids must have shape [5, k], got [4, 2]": {"expert_ids": IDS[1:]},
    "expert_ids must have shape [5, k], got [5]": {"expert_ids": IDS[:, 0]},
    "expert_ids must have dtype int32 or int64, got float32": {"expert_ids": WEIGHTS, "expert_weights": IDS},
    "expert_weights must have shape [5, 2], got [5, 1]": {"expert_weights": WEIGHTS[:, :1]},
    "residual must broadcast to shape [5, 8], got [5, 2]": {"residual": WEIGHTS},
    "activation must be one of": {"activation": "swish"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    good = {"x": X, "gate_up": GATE_UP, "down": DOWN, "expert_ids": IDS, "expert_weights": WEIGHTS}
    fv.moe(**good)
    with pytest.raises((TypeError, ValueError)) as caught:
        fv.moe(**good | MISTAKES[message])
    assert str(caught.value).startswith(message)


@on_our_kernels()
def test_too_many_experts_are_declined(target):
    layer = random_layer(target, [[0]], moe.MAX_EXPERTS + 1, 1, 1)
    target.check_or_decline({target.backend: "too_large"}, fv.moe, *layer)


@pytest.mark.parametrize(
    "target",
    [*targets(["triton"], [torch.float32]), pytest.param(Target("torch", "cpu", torch.float32), id="cpu")],
)
@pytest.mark.parametrize("ids", [[[0, 2], [2, 2], [-1, 0], [4, 7]], [[4, -1]] * 4], ids=["some", "none_here"])
def test_gradients_are_those_of_the_formula(target, ids):
    layer = random_layer(target, ids, 4, 16, 8)
    x, gate_up, down, _, weights = layer
    leaves = [each.requires_grad_() for each in (x, gate_up, down, weights)]
    seed = target.make(4, 16)
    found = torch.autograd.grad(target.run(fv.moe, *layer, activation="relu", residual=x) + x, leaves, seed)
    expected = torch.autograd.grad(
        exact_with_relu(*layer) + 2 * x, leaves, seed.double(), materialize_grads=True
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_example_in_the_docs_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "moe.md").read_text(), re.DOTALL)[1]
    exec(example, scope := {})
    assert scope["y"].shape == (10, 64) and scope["y"].isfinite().all()
