"""A decoder's layer is five of our calls, with nothing between them."""

import copy
import itertools
import re
from unittest import mock

import pytest
import torch
from torch._inductor.graph import GraphLowering

import fused_vendor as fv
from fused_vendor import patterns
from fused_vendor.patterns.editor import our_op
from fused_vendor.patterns.masks import SharedMaskMatch
from fused_vendor.patterns.values import is_reshape, order_of
from fused_vendor.policy import rewrites
from tests.chain.models import DENSE, LAYERS, MIXTURE, decode_step, decoder
from tests.compile.support import FORCED, compiled, only_rewritten, rewritten
from tests.fp8.support import relative_error
from tests.programs import trial
from tests.programs.counting import fused_calls
from tests.programs.generator import entry_of, generate

pytestmark = [
    pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`"),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),
]


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_dense_layer_is_five_calls(family):
    """The cache counts its tokens too. Inductor does that for all layers at the graph's end."""
    model, steps = decoder(family), []

    def why_not(match):
        return rewrites.why_not_in_eager(match) if isinstance(match, SharedMaskMatch) else None

    def rewrite(module, inputs):
        assert rewritten([*patterns.rewrite(module.graph, why_not)])
        calls = itertools.dropwhile(lambda each: not our_op(each), module.graph.nodes)
        steps.extend(
            our_op(each) or each.target for each in calls if not (is_reshape(each) or order_of(each))
        )
        module.recompile()
        return module

    found = decode_step(model, torch.compile(model, backend=rewrite, fullgraph=True))()
    assert steps == [DENSE[0], "add_", *DENSE[1:]] * LAYERS + ["_rms_linear", "output"]
    assert relative_error(found, decode_step(model)().double()) < 0.03


@pytest.mark.thorough
def test_inductor_puts_no_launch_between_them():
    class Generated(BaseException):
        """It spares the C++ compiler."""

    def generate_only(lowering):
        raise Generated(lowering.codegen()[0].value)

    model = decoder("qwen3")
    with (
        mock.patch.object(GraphLowering, "compile_to_module", generate_only),
        torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
        pytest.raises(Generated) as caught,
    ):
        decode_step(model, compiled(model, FORCED))()
    code = caught.value.args[0].partition("def call(")[2]
    launches = re.findall(
        r"^ +(?:\w+ = )?(?:torch\.ops\.fused_vendor\.(\w+)|cpp_fused|extern_kernels)", code, re.M
    )
    # Nothing but the first layer's mask may come after the first of our calls, and before the last.
    names = (each.removeprefix("_summarized_") or "other" for each in launches)  # force shares the mask
    ours = " ".join(names).partition("attention")[2]
    assert " ".join([*(DENSE * LAYERS)[2:], "_rms_linear"]) in ours, launches


@pytest.mark.parametrize(
    ("family", "layer", "sizes"),
    [
        ("qwen3", DENSE, {}),
        ("qwen3_moe", MIXTURE, {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        pytest.param("mixtral", MIXTURE, {}, marks=pytest.mark.thorough),
    ],
    ids=["qwen3", "qwen3_moe", "mixtral"],
)
def test_optimize_makes_the_same_chain(family, layer, sizes):
    plain = decoder(family, num_hidden_layers=1, **sizes)
    model = copy.deepcopy(plain)
    fv.optimize(model, force=True)
    step = decode_step(model, prefill=plain)
    with fused_calls() as calls:
        found = step()
    assert [each.op for each in calls][: len(layer)] == layer
    assert relative_error(found, decode_step(plain)().double()) < 0.03


def test_one_line_of_the_policy_switches_it_on(monkeypatch):
    def gemma(x, norm_weight, weight):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + norm_weight.float())
        return torch.nn.functional.linear(normed.type_as(x)[:, -1], weight)

    def ops():
        with fused_calls() as calls:
            only_rewritten(gemma, rewrites.why_not)[0](*given)
        return [each.op for each in calls]

    given = [torch.randn(shape).bfloat16() for shape in ((2, 3, 32), (32,), (48, 32))]
    monkeypatch.setattr(rewrites, "facts_of", lambda device: fv.core.device.KNOWN_GPUS["sm_90"])
    monkeypatch.setattr(rewrites.build, "missing_tool", lambda *needs: None)
    assert ops() == ["_rms_linear"]


@pytest.mark.parametrize("entry", ["optimize", "backend"])
def test_random_programs_in_16_bits_agree_with_their_plain_selves(entry):
    sources = (generate(each) for each in itertools.count() if entry_of(each) == entry)
    wanted = ("# pre_norm\n", "= torch.bfloat16, 2,")
    fitting = (each for each in sources if all(text in each for text in wanted) and "LayerNorm" not in each)
    for source in itertools.islice(fitting, 12):
        verdict = trial.check(source)
        assert not verdict.failure, f"{verdict.failure}\n{source}"
        if any(each.startswith("_rms_") for each in verdict.rewrites):
            return
    pytest.fail("no norm joined a product")
