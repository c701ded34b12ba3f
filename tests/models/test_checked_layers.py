"""Another library's layer is taken only while its own code computes what ours does."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import MixtralConfig
from transformers.activations import ACT2FN
from transformers.integrations import finegrained_fp8
from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear
from transformers.integrations.moe import use_experts_implementation

import fused_vendor.experts  # noqa: F401
from fused_vendor import integrations
from tests.models.checkpoints import float8_parameter
from tests.support import GPU

pytestmark = pytest.mark.filterwarnings("ignore:fused_vendor leaves")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def future_experts(implementation="fused_vendor"):
    """Of a class of its own, with settings that no release has."""

    @use_experts_implementation
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.GELU()
            self.cap, self.gain, self.floor, self.shift, self.mixer = None, 1.0, 0.0, None, nn.Identity()
            self.gate_up_proj = nn.Parameter(torch.randn(4, 32, 24) / 3)
            self.down_proj = nn.Parameter(torch.randn(4, 24, 16) / 3)

        def _apply_gate(self, both):
            gate, up = both.chunk(2, -1)
            up = up if self.cap is None else up.clamp(-self.cap, self.cap)
            hidden = self.act_fn(gate) * up * self.gain * getattr(self.config, "boost", 1) + self.floor
            return self.mixer(hidden if self.shift is None else hidden + self.shift)

    return Experts(MixtralConfig(experts_implementation=implementation)).eval()


def routed(width=24, dtype=torch.float32, device="cpu"):
    return [
        each.to(device)
        for each in (torch.randn(6, width).to(dtype), torch.randint(4, (6, 2)), torch.rand(6, 2))
    ]


def by_library(layer, *inputs):
    layer.config._experts_implementation = "grouped_mm"
    result = layer(*inputs)
    layer.config._experts_implementation = "fused_vendor"
    return result


def setting(name, value):
    return lambda layer: setattr(layer, name, copy.deepcopy(value))


def halved(layer, both):
    return both[..., ::2] / 2


def of_another_class(layer):
    layer.__class__ = type("Experts", (type(layer),), {"_apply_gate": halved})


CHANGES = {
    "new setting": setting("cap", 0.5),
    "number": setting("gain", 1.5),
    "parameter": setting("shift", nn.Parameter(torch.ones(16))),
    "child": setting("mixer", nn.LayerNorm(16)),
    "activation": setting("act_fn", nn.ReLU()),
    "child's setting": lambda layer: setattr(layer.act_fn, "approximate", "tanh"),
    "child's hook": lambda layer: layer.act_fn.register_forward_hook(lambda _, given, result: result * 3),
    "child's pre-hook": lambda layer: layer.mixer.register_forward_pre_hook(lambda _, given: given[0] * 3),
    "child's forward": lambda layer: setattr(layer.act_fn, "forward", torch.tanh),
    "config": lambda layer: setattr(layer.config, "boost", 2),
    "method": lambda layer: setattr(layer, "_apply_gate", types.MethodType(halved, layer)),
    "class's method": lambda layer: setattr(type(layer), "_apply_gate", halved),
    "class": of_another_class,
}


def compiled(function, graphs, **options):
    torch.compiler.reset()
    return torch.compile(
        function, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True, **options
    )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
# By default, torch 2.11's compiler misses a module's first hook, with or without us.
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
def test_a_later_change_is_followed(change, is_compiled, calls):
    layer, inputs, graphs = future_experts(), routed(), []
    run = compiled(layer, graphs) if is_compiled else layer
    torch.testing.assert_close(before := run(*inputs), by_library(layer, *inputs))
    assert "fused_vendor.moe" in graphs[0] if is_compiled else calls == [("moe", "gelu", calls[0][2])]
    CHANGES[change](layer)
    expected = by_library(layer, *inputs)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close(run(*inputs), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setting("cap", 60000.0), "computes more"),
        (setting("floor", 1e-9), "computes more"),
        (setting("gain", 1.001), "computes more"),
        (setting("shift", nn.Parameter(torch.zeros(16))), "uses its shift"),
        (setting("mixer", nn.PReLU(init=1.0)), "uses its mixer.weight"),
        (setting("mixer", nn.Dropout(1e-9)), "random"),
        (lambda layer: setattr(layer.config, "_experts_implementation", "sonicmoe"), "sonicmoe"),
    ],
)
def test_a_difference_that_todays_values_hide_is_found(change, reason):
    change(layer := future_experts())
    state = torch.get_rng_state()
    assert reason in integrations.why_not_experts(layer)
    assert torch.equal(state, torch.get_rng_state())


GAIN, SEEN = 1.0, []


def gated(both):
    return F.silu(both[..., : both.shape[-1] // 2]) * both.chunk(2, -1)[1]


def amplified(both):
    return gated(both) * GAIN


def closed_over(gain):
    return lambda _, both: gated(both) * gain


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (lambda _, both: gated(both), None),
        (lambda _, both: amplified(both), "uses GAIN"),
        (lambda _, both: SEEN.append(both) or gated(both), "uses SEEN"),
        (closed_over(1.0), "uses gain"),
        (lambda _, both: gated(both) * (2 if len(both) < 4 else 1), "single token"),
    ],
)
def test_a_users_code_may_depend_only_on_the_layer(method, reason):
    type(layer := future_experts())._apply_gate = method
    found = integrations.why_not_experts(layer)
    assert reason in found if reason else found is None
    assert not SEEN


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("silu", "silu"),
        ("gelu", "gelu"),
        ("gelu_python", "gelu"),
        ("relu", "relu"),
        ("quick_gelu", "quick_gelu"),
    ]
    + [(name, "gelu_tanh") for name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")]
    + [(name, None) for name in ("gelu_10", "relu6", "mish")],
)
def test_the_check_finds_the_activation_with_no_weights_loaded(name, ours, implementation):
    with torch.device("meta"):
        layer = future_experts(implementation)
        layer.act_fn = ACT2FN[name]
        if ours is None:
            assert "another activation" in integrations.why_not_experts(layer)
        else:
            assert integrations.options_of_experts(layer)["activation"] == ours


@pytest.mark.parametrize(
    "act_fn", [ACT2FN["gelu_pytorch_tanh"], ACT2FN["gelu"], ACT2FN["gelu_python"], F.silu]
)
def test_one_graph_serves_every_layer_and_length(act_fn):
    first, graphs = future_experts(), []
    del first.act_fn
    first.act_fn = act_fn
    run = compiled(lambda layer, *inputs: layer(*inputs), graphs, dynamic=True)
    for index, layer in enumerate([first, copy.deepcopy(first)]):
        layer.layer_idx, inputs = index, [each[index:].clone() for each in routed()]
        torch.testing.assert_close(run(layer, *inputs), by_library(layer, *inputs))
    assert len(graphs) == 1 and "fused_vendor.moe" in graphs[0]


@pytest.mark.parametrize("strict", [False, True])
def test_export_may_be_the_first_call(strict):
    layer, inputs = future_experts(), routed()
    program = torch.export.export(layer, (*inputs,), strict=strict)
    assert "fused_vendor.moe" in program.graph_module.code
    torch.testing.assert_close(program.module()(*inputs), by_library(layer, *inputs))


def test_the_callers_default_dtype_does_not_change_the_verdict():
    layer = future_experts()
    torch.set_default_dtype(torch.float16)
    try:
        assert integrations.why_not_experts(layer) is None
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_a_capture_may_be_the_first_call():
    warm, layer = [future_experts().to(GPU, torch.bfloat16) for _ in range(2)]
    inputs, graph = routed(dtype=torch.bfloat16, device=GPU), torch.cuda.CUDAGraph()
    layer.load_state_dict(warm.state_dict())
    expected = warm(*inputs)
    with torch.cuda.graph(graph):
        result = integrations.run_experts(layer, *inputs)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_experts_multiply_in_their_own_dtype(dtype, autocast, calls):
    layer, (x, *routing) = future_experts().bfloat16(), routed(dtype=dtype)
    x *= 1 if dtype == torch.float16 else 200
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        result, expected = layer(x, *routing), by_library(layer, x, *routing)
    assert len(calls) == 1 and result.dtype == expected.dtype
    assert (result - expected).float().norm() < 0.02 * expected.float().norm()


def fp8_experts(implementation, scheme="dynamic"):
    cls = type("FP8Experts", (finegrained_fp8.FP8Experts,), {})
    cls = use_experts_implementation(cls, experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)
    config = MixtralConfig(hidden_size=256, intermediate_size=384, experts_implementation=implementation)
    return cls(config, (128, 128), scheme)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm", "fused_vendor"])
def test_fp8_experts_are_checked_with_no_kernels(implementation):
    own, layer = finegrained_fp8.load_finegrained_fp8_kernel, fp8_experts(implementation)
    assert integrations.why_not_experts(layer) is None
    layer.limit = 7.0
    assert "computes more" in integrations.why_not_experts(layer)
    assert finegrained_fp8.load_finegrained_fp8_kernel is own


def test_fp8_experts_with_a_stored_scale_for_x_are_taken():
    assert integrations.why_not_experts(fp8_experts("fused_vendor", "static")) is None


def test_soft_caps_are_not_dropped():
    if not hasattr(layer := fp8_experts("fused_vendor"), "gate_softcap"):
        pytest.skip("this transformers has no soft caps")
    layer.gate_softcap = layer.up_softcap = 4.0
    assert "computes more" in integrations.why_not_experts(layer)


def test_a_norm_after_each_expert_is_not_dropped():
    muse = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    sizes = {"num_local_experts": 4, "moe_hidden_size": 24, "moe_intermediate_size": 16}
    layer = muse.MuseSparkExperts(muse.MuseSparkTextConfig(**sizes, experts_implementation="fused_vendor"))
    for each in layer.parameters():
        each.normal_()
    inputs = routed()
    with pytest.warns(UserWarning, match="leaves MuseSparkExperts to transformers"):
        assert torch.equal(layer(*inputs), by_library(layer, *inputs))


def torchao_linear(granularity):
    layer = nn.Linear(256, 128, dtype=torch.bfloat16)
    layer.weight = float8_parameter(layer.weight, granularity)
    return layer


def transformers_linear(base, *settings):
    """Of a class of its own, with a setting that no release has."""

    def forward(self, x):
        result = base.forward(self, x)
        return result if self.cap is None else result.clamp(max=self.cap)

    cls = type(base.__name__, (base,), {"forward": forward, "cap": None, "__module__": base.__module__})
    layer = cls(256, 128, *settings, has_bias=True)
    for each in layer.parameters():
        each.data = torch.rand(each.shape).to(each.dtype)
    return layer


LINEARS = {
    "block": functools.partial(transformers_linear, finegrained_fp8.FP8Linear, (128, 128)),
    "static": functools.partial(transformers_linear, finegrained_fp8.FP8Linear, None, "static"),
    "compressed": functools.partial(transformers_linear, CompressedTensorsFP8Linear),
    "torchao-row": functools.partial(torchao_linear, "PerRow"),
    "torchao-tensor": functools.partial(torchao_linear, "PerTensor"),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", LINEARS)
def test_a_linear_layer_is_one_op_until_it_changes(name, dynamic):
    layer, x, graphs = LINEARS[name](), torch.randn(5, 256).bfloat16(), []

    def or_doubled(layer, x):
        return x * 2 if (result := integrations.run_quantized_linear(layer, x)) is None else result

    run = compiled(or_doubled, graphs, dynamic=dynamic)
    assert torch.equal(run(layer, x), integrations.run_quantized_linear(layer, x))
    assert graphs[0].count("fused_vendor.fp8_linear(") == 1
    if name.startswith("torchao"):
        layer.weight.act_quant_kwargs.hp_value_ub = 1000.0
    else:
        layer.cap = 1e4
    assert integrations.run_quantized_linear(layer, x) is None
    assert torch.equal(run(layer, x), x * 2)
    assert "quantised" in integrations.why_opaque(layer)


def test_a_tensor_that_a_later_torchao_adds_is_not_dropped():
    weight = torchao_linear("PerRow").weight
    namespace = {"__module__": type(weight).__module__, "optional_tensor_data_names": ["smoothing"]}
    weight.__class__, weight.smoothing = type("Float8Tensor", (type(weight),), namespace), torch.ones(256)
    assert "uses its smoothing" in integrations.read_weight(weight)
