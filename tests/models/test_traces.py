"""When a block is traced, and what happens when it cannot be."""

import copy
import threading
from unittest import mock

import pytest
import torch
import transformers as hf
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fused_vendor as fv
from fused_vendor.models import survey, traces
from fused_vendor.runtime import dispatch
from tests.models import zoo
from tests.support import GPU


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_a_new_length_or_batch_size_traces_nothing(traced, calls):
    model, _ = zoo.build("bert")
    fv.optimize(model)
    model(torch.ones(3, 3, dtype=torch.long))
    assert traced.count("BertLayer") == 1
    traced.clear()
    for shape in ((2, 9), (5, 128), (7, 2)):
        calls.clear()
        model(torch.ones(shape, dtype=torch.long))
        assert sum("residual" in given for _, _, given in calls) == 4
    assert not traced


def test_images_are_traced_again_only_for_the_sizes_that_change(traced):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval()
    fv.optimize(model)
    for batch in (2, 3, 4, 9):
        model(torch.ones(batch, 4, 4, 8))
    assert len(traced) == 2


def llama():
    sizes = zoo.SIZES | {"num_hidden_layers": 4, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **zoo.TOKENS)), "LlamaDecoderLayer"


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=4, n_head=2, **zoo.TOKENS)), "GPT2Block"


def bart():
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.BartConfig(d_model=64, **both, **zoo.TOKENS)
    return hf.BartForConditionalGeneration(config), "BartDecoderLayer"


@pytest.mark.parametrize("make", [llama, gpt2, bart])
def test_all_layers_share_the_traces_of_generate(make, traced, calls):
    model, layer = make()
    inputs = zoo.text()
    options = {**inputs, "min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    options |= {"attention_mask": inputs["attention_mask"].flip(1), "return_dict_in_generate": True}
    expected = model.eval().generate(**options, output_logits=True)
    report = fv.optimize(model)
    result = model.generate(**options, output_logits=True)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert 2 <= traced.count(layer) <= 3 and not report.skipped
    # transformers 5.27 passes the heads of a group as queries, which are then left to SDPA.
    assert make is llama or any(op == "attention" for op, _, _ in calls)
    cache, plain = (
        getattr(each.past_key_values, "self_attention_cache", each.past_key_values)
        for each in (result, expected)
    )
    assert type(cache.layers) is list
    torch.testing.assert_close([each.keys for each in cache.layers], [each.keys for each in plain.layers])


@pytest.mark.parametrize("kind", ["static", "growing"])
def test_a_cache_that_sets_itself_up_on_the_first_call(kind, calls):
    model, inputs = zoo.build("llama")
    ids, results = inputs["input_ids"], []
    for _ in range(2):
        cache = hf.StaticCache(model.config, 32) if kind == "static" else hf.DynamicCache()
        results.append([model(each, past_key_values=cache).logits for each in (ids[:, :-1], ids[:, -1:])])
        fv.optimize(model)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert sum("k_cache" in given for _, _, given in calls) == (2 if kind == "static" else 0)
    # CUDA graphs need the mark that transformers leaves out while it is being compiled.
    assert hasattr(cache.layers[1].keys, "_dynamo_static_input_type") == (kind == "static")


class Scaled(nn.Module):
    def __init__(self, place=0):
        super().__init__()
        self.inner, self.fc, self.place = nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 8), place

    def forward(self, x, factor=1.0):
        return self.fc(self.inner(x)) * factor + self.place


def test_a_setting_that_keeps_changing_is_not_traced_for_ever(traced, calls, monkeypatch):
    monkeypatch.setattr(traces, "MOST_TRACES_OF_A_BLOCK", 3)
    model, x = Scaled().eval(), torch.randn(2, 8)
    plain = copy.deepcopy(model)
    report = fv.optimize(model)
    for step in range(6):
        torch.testing.assert_close(model(x, step / 7), plain(x, step / 7))
    assert traced == ["Scaled"] * 3 + ["Sequential"] and calls[-1][1] == "gelu"
    assert "keeps changing" in report.skipped[""]


def test_nor_is_each_of_many_layers(traced, monkeypatch):
    monkeypatch.setattr(traces, "MOST_BLOCKS_TRACED", 2)
    model, x = nn.Sequential(*map(Scaled, range(5))).eval(), torch.randn(2, 8)
    expected = model(x)
    fv.optimize(model)
    torch.testing.assert_close([model(x), model(x)], [expected] * 2)
    assert traced == ["Scaled"] * 2 + ["Sequential"]


class Talkative(Scaled):
    def forward(self, x):
        print("called")
        return super().forward(x)


def test_a_block_that_cannot_be_traced_runs_as_it_is_and_its_parts_are_fused(traced, calls, capfd):
    model = nn.Sequential(Talkative(), Talkative()).eval()
    report = fv.optimize(model)
    for rows in (2, 3):
        model(torch.randn(rows, 8))
    assert capfd.readouterr() == ("called\n" * 4, "")
    assert traced == ["Talkative", "Sequential"] and [each[1] for each in calls] == ["gelu"] * 4
    assert "cannot be traced whole" in report.skipped["1"] and report.fused["1.inner.0"] == "linear + gelu"


def test_an_error_is_the_plain_models_and_spoils_nothing(calls, capfd):
    model = Scaled().eval()
    fv.optimize(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(2, 7))
    model(torch.ones(2, 8))
    assert len(calls) == 2 and capfd.readouterr() == ("", "")


class LooksUp(Scaled):
    def forward(self, x, rows, is_noisy=False):
        self.place += 1 - is_noisy
        noise = torch.rand_like(x) if is_noisy else 0
        return self.inner(x + noise)[rows]


@pytest.mark.filterwarnings("error:fused_vendor")
@pytest.mark.parametrize("is_noisy", [False, True])
def test_what_a_block_does_before_an_error_happens_once(is_noisy, calls):
    found = []
    for prepare in (fv.optimize, fv.restore):
        prepare(model := LooksUp().eval())
        torch.manual_seed(0)
        with pytest.raises(IndexError):
            model(torch.ones(2, 8), torch.tensor([0, 5]), is_noisy)
        found.append((model.place, torch.rand(()).item()))
    assert found[0] == found[1] and len(calls) == (1 if is_noisy else 2)


@pytest.mark.parametrize(("error", "attempts"), [(ValueError, 1), (torch.OutOfMemoryError, 2)])
def test_a_fault_of_ours_is_told_and_the_result_is_still_right(error, attempts):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(2, 8)
    expected, report = model(x), fv.optimize(model)
    model(x)
    with (
        mock.patch.object(dispatch, "call", side_effect=error("planted")) as failing,
        pytest.warns(RuntimeWarning, match="Sequential's own code.*planted") as warned,
    ):
        assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert failing.call_count == len(warned) == attempts and "planted" in report.skipped[""]


def test_a_block_with_hooks_is_searched_once_and_runs_whole_when_they_are_gone(traced):
    model, x = nn.Sequential(Scaled(), Scaled()).eval(), torch.randn(2, 8)
    fv.optimize(model)
    hooks = [each.fc.register_forward_hook(lambda *given: None) for each in model]
    model(x)
    with (
        mock.patch.object(survey, "blocks_in") as parts,
        mock.patch.object(survey, "first_intercepted") as all_,
    ):
        model(x)
    assert not (parts.called or all_.called)
    hooks[1].remove()
    model(x)
    assert traced == ["Sequential", "Scaled"]


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = [nn.Linear(16, 32) for _ in range(3)]

    def forward(self, x, keys, values, slots):
        q, k, v = [each(x).unflatten(-1, (4, 8)).transpose(1, 2) for each in (self.q, self.k, self.v)]
        return q, keys.index_copy_(2, slots, k), values.index_copy_(2, slots, v)


@pytest.mark.parametrize("overlap", ["values", "x"])
def test_a_cache_may_come_to_overlap_another_operand(overlap, traced, calls):
    def outcome(call, overlap):
        torch.manual_seed(0)
        given = {
            "x": torch.randn(2, 3, 16),
            "keys": torch.randn(2, 4, 9, 8),
            "values": torch.randn(2, 4, 9, 8),
        }
        if overlap:
            given[overlap] = given["keys"].view(-1)[: given[overlap].numel()].view_as(given[overlap]).detach()
        return call(**given, slots=torch.tensor([7, 0, 3])), given

    plain = copy.deepcopy(model := Caching().eval())
    fv.optimize(model, force=True)
    for each in (None, overlap):
        torch.testing.assert_close(outcome(model, each), outcome(plain, each))
    assert calls[0][0] == "_qkv_linear_into_cache"
    assert len(traced) == len(calls) == 1  # the same graph ran, and asked for no kernel


def test_tracing_leaves_random_numbers_and_torch_compile_alone():
    model, x = Scaled().eval(), torch.randn(2, 8)
    state, settings = torch.get_rng_state(), torch._dynamo.config.get_config_copy()
    assert fv.optimize(model).share and model(x) is not None
    assert torch.equal(torch.get_rng_state(), state) and torch._dynamo.config.get_config_copy() == settings
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(1)) == 1


class Noting(TorchDispatchMode):
    def __init__(self):
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def test_a_dispatch_mode_sees_the_fused_ops_and_not_the_tracing(calls):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).eval()
    fv.optimize(model)
    with Noting() as mode:
        model(torch.ones(2, 8))
    assert mode.names == ["ones", "linear", "linear"] and len(calls) == 2


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


def test_a_function_mode_sees_the_plain_calls_unless_it_only_sets_the_device(calls):
    model, x = Scaled().eval(), torch.randn(2, 8)
    plain = copy.deepcopy(model)
    fv.optimize(model)
    with Doubling():
        assert torch.equal(model(x), plain(x))
    with torch.device("cpu"):
        torch.testing.assert_close(model(x), plain(x))
    assert len(calls) == 2


def test_threads_may_make_the_first_call_together(traced):
    model, x, results = Scaled().eval(), torch.randn(2, 8), []
    expected = model(x)
    fv.optimize(model)
    threads = [threading.Thread(target=torch.no_grad()(lambda: results.append(model(x)))) for _ in range(4)]
    for step in ("start", "join"):
        for each in threads:
            getattr(each, step)()
    torch.testing.assert_close(results, [expected] * 4)
    assert traced == ["Scaled"]


@pytest.mark.gpu
def test_a_capture_may_be_the_first_call(traced):
    model = Scaled().to(GPU, torch.bfloat16).eval()
    x, graph = torch.randn(2, 8, device=GPU, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    expected = model(x)
    fv.optimize(model)
    with torch.cuda.graph(graph):
        result = model(x)
    graph.replay()
    assert torch.equal(result, expected) and not traced
