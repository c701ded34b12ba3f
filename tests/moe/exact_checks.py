"""Exact checks of `moe`'s options and formats, which a GPU and the emulator both run."""

import torch

import fused_vendor as fv
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.schemes import scale_shape
from tests.four_bit.support import INT4, MXFP4, Kind
from tests.moe.layers import integer_layer, with_exact_scales

# Those of the two models, with an activation that rounds nothing.
CLAMPED = {"interleaved": True, "limit": 3.0, "up_offset": 1.0}
WEIGHTED = {"weights_on_input": True}
EXPERTS = 3
# The kinds of gate_up and down. The pairs of int4 have all its group sizes, and share a build.
BOTH_MXFP4 = MXFP4, MXFP4
INT4_PAIRS = (
    (Kind("int4", 32, zeros=True), INT4),
    (Kind("int4", None, zeros=True), Kind("int4", 64)),
    (Kind("int4", 128, zeros=True), Kind("int4", 32)),
)


def uneven_ids(tokens, top_k=2):
    """The first expert gets most of the pairs, and some name none."""
    ids = torch.tensor([0, 0, 0, 0, 1, 2, 2, -1, EXPERTS])[torch.randint(9, (tokens, top_k))]
    ids[0] = 0
    return ids


def exact_result(x, gate_up, down, ids, shares, gate_up_bias=None, down_bias=None, **options):
    """Under relu. It rounds the hidden rows and the experts' results, as the kernels do, and nothing else."""
    total = torch.zeros_like(x, dtype=torch.float64)
    limit = options.get("limit", torch.inf)
    for expert in range(len(down)):
        tokens, choices = (ids == expert).nonzero().unbind(1)
        share = shares[tokens, choices, None].double()
        before, after = (share, 1) if options.get("weights_on_input") else (1, share)
        first, second = [0 if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        both = x[tokens].double() * before @ gate_up[expert].double().T + first
        gate, up = (both[:, ::2], both[:, 1::2]) if options.get("interleaved") else both.chunk(2, -1)
        hidden = gate.clamp(0, limit) * (up.clamp(-limit, limit) + options.get("up_offset", 0))
        rows = hidden.to(x.dtype).double() @ down[expert].double().T + second
        total.index_add_(0, tokens, rows.to(x.dtype).double() * after)
    assert total.any() and total.isfinite().all()
    return total.to(x.dtype)


def whole_biases(target, gate_up, down):
    first, second = [target.tensor(torch.randint(-2, 3, each.shape[:2]).tolist()) for each in (gate_up, down)]
    return {"gate_up_bias": first, "down_bias": second.T.contiguous().T}


def check_16_bits(target, tokens, width, inner, options, *, config=None, is_transposed=False):
    x, *weights, ids, shares = integer_layer(target, uneven_ids(tokens), EXPERTS, width, inner)
    weights = [each.mT.contiguous().mT if is_transposed else each for each in weights]
    layer, options = (x, *weights, ids, 2 * shares + 1), options | whole_biases(target, *weights)
    result = target.run(fv.moe, *layer, activation="relu", config=config, **options)
    assert torch.equal(result, exact_result(*layer, **options))


def check_fp8(target, scheme, tokens, width, inner, *, interleaved, config=None):
    """With every option. The limit and the biases keep what `with_exact_scales` has set up."""
    x, gate_up, down, ids, shares = integer_layer(target, uneven_ids(tokens), EXPERTS, width, inner)
    with_exact_scales(x, gate_up, down)
    options = whole_biases(target, gate_up, down)
    gate_bias, up_bias = options["gate_up_bias"].mul_(2).chunk(2, 1)
    gate_bias[:, ::128], up_bias[:] = 0, -1
    gate_up[:, inner::128, 1] = 4
    if interleaved:
        order = torch.arange(2 * inner).view(2, -1).T.flatten()
        gate_up, options["gate_up_bias"] = gate_up[:, order], options["gate_up_bias"][:, order]
    options |= WEIGHTED | {"interleaved": interleaved, "limit": 28.0, "up_offset": 1.0}
    weights = [
        fv.Quantized(each.float().to(FP8), torch.randint(1, 3, scale_shape(each.shape, scheme)).to(x).float())
        for each in (gate_up, down)
    ]
    routing = ids, shares.abs() + 1
    result = target.run(fv.moe, x, *weights, *routing, activation="relu", config=config, **options)
    assert torch.equal(result, exact_result(x, *[each.dequantize() for each in weights], *routing, **options))


def check_four_bits(target, kinds, tokens, width, inner, options, *, config=None):
    """On random codes. `kinds` are gate_up's and down's. x is sparse, so that float32 holds every sum."""
    gate_up, first = kinds[0].random(target, EXPERTS, 2 * inner, width, exact=True)
    down, second = kinds[1].random(target, EXPERTS, width, inner, exact=True)
    x = torch.zeros(tokens, width).scatter(1, torch.randint(width, (tokens, 11)), 1 / 8)
    x[:, -1] = -1 / 8
    x = x.to(target.device, target.dtype)
    if kinds[0].format == "mxfp4":  # a large scale takes another way through the streaming kernel
        gate_up.scale[..., -1] += 3
        first[..., -32:] *= 8
        x[:, -32:] /= 8
    routing = uneven_ids(tokens).to(target.device), target.tensor([[1, -2]]).expand(tokens, -1)
    options = options | whole_biases(target, first, second) if options else {}
    result = target.run(fv.moe, x, gate_up, down, *routing, activation="relu", config=config, **options)
    assert torch.equal(result, exact_result(x, first, second, *routing, **options))


def check_every_mxfp4_code_under_every_scale(target, *, config=None):
    """Each row of `down` has one scale, and each token picks one of its columns. 255 is NaN."""
    scales = torch.arange(256).view(1, -1, 1).byte()
    down, values = MXFP4.weight(target, torch.arange(32).expand(1, 256, -1) % 16, scales)
    ones = torch.eye(32, 256).repeat_interleave(2, 0)[None].long() * 2
    gate_up, _ = MXFP4.weight(target, ones, torch.full((1, 64, 8), 127).byte())
    x = torch.eye(32, 256).to(target.device, target.dtype)
    routing = torch.zeros(32, 1, dtype=torch.int32, device=x.device), target.full((32, 1), 1)
    result = target.run(fv.moe, x, gate_up, down, *routing, activation=None, interleaved=True, config=config)
    expected = values[0].T.to(target.dtype)
    is_finite = expected.isfinite().all(0) & (scales.flatten() < 255).to(x.device)
    assert torch.equal(result[:, is_finite], expected[:, is_finite])
    assert result[:, 255].isnan().all() and not result[:, ~is_finite].isfinite().any()
