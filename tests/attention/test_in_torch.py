"""Graphs, compilers, gradients and mistakes. tests/test_torch.py has what all ops share, such as opcheck."""

import re

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import fused_vendor as fv
from fused_vendor.ops import packed_attention_reference
from tests.attention import oracle
from tests.attention.support import KERNELS, both_layouts, judge, on_every_backend, packed_call
from tests.support import GPU, ROOT, Target, targets

ON_A_CPU = Target("torch", "cpu", torch.float32)
SHAPING = {"causal": True, "window": (20, None), "softcap": 2.0}


@pytest.mark.parametrize("target", targets([*KERNELS, "torch"], [torch.bfloat16], interpreted=False))
@both_layouts
@pytest.mark.parametrize("hint", [1, 256])
def test_a_replayed_graph_follows_new_lengths_and_tables(target, page, hint):
    function, args = packed_call(target, [1, 1, 1, 200], [1500, 1500, 1500, 1500], page, 8, 2)
    args[6 if page else 5] = hint
    if page:
        args[1].normal_(), args[2].normal_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which any synchronisation would break
        result = target.run(function, *args, causal=True)
    for _ in range(6):
        args[0].normal_()
        of_q = args[4 if page else 3]
        of_q.copy_(of_q.random_(204).sort().values)
        if page:
            args[3].random_(len(args[1])), args[5].random_(1500)
        else:
            args[4].copy_(args[4].random_(6000).sort().values)
        graph.replay()
        judge(target, result, function, *args, causal=True)


@pytest.mark.gpu
def test_the_torch_path_takes_no_memory_for_all_pairs_of_tokens():
    target = Target("torch", GPU, torch.bfloat16)
    function, args = packed_call(target, [1024] * 32, [1024] * 32, heads=4)
    args[0].requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*args, backend="torch").sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2**30  # all logits would take 16 times that


def assert_right_gradients(target, function, args, sinks):
    def gradients(run, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in (*args[:3], sinks)]
        result = run(function, *leaves[:3], *args[3:], sinks=leaves[3], **SHAPING)
        return torch.autograd.grad(result, leaves, seed.to(dtype))

    seed = torch.randn_like(args[0])
    for got, wanted in zip(
        gradients(target.run, target.dtype), gradients(oracle.of, torch.float64), strict=True
    ):
        assert (got - wanted).norm() <= max(2 * torch.finfo(target.dtype).eps, 1e-5) * wanted.norm()


@on_every_backend(interpreted=False)
@both_layouts
def test_gradients_of_packed_sequences(target, page, monkeypatch):
    monkeypatch.setattr(packed_attention_reference, "STEP_ELEMENTS", 20_000)
    function, args = packed_call(target, [30, 0, 5], [50, 9, 3], page, 4, 2)
    assert_right_gradients(target, function, args, target.make(4))


@on_every_backend(interpreted=False)
def test_gradients_of_dense_operands(target):
    assert_right_gradients(
        target, fv.attention, [target.make(2, 4, 50, 64), *target.make(2, 2, 2, 20, 64)], target.make(4)
    )


@both_layouts
def test_new_sizes_and_hints_need_no_new_graph(page):
    torch.compiler.reset()
    function, _ = packed_call(ON_A_CPU, [1], [1], page)
    compiled, stance = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True), "default"
    for queries, keys in [([3, 4, 6], [90, 5, 8]), ([40, 2], [40, 70]), ([9] * 5, [33] * 5)]:
        _, args = packed_call(ON_A_CPU, queries, keys, page)
        args[1:3] = [each.clone() for each in args[1:3]]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*args), function(*args))
        stance = "fail_on_recompile"


def test_a_hint_may_be_a_cpu_tensor_in_a_whole_graph():
    torch.compiler.reset()
    function, args = packed_call(ON_A_CPU, [3, 4], [9, 5])

    def call(q, k, v, of_q, of_k):
        return function(q, k, v, of_q, of_k, of_q.diff().max(), of_k.diff().max())

    assert torch.equal(torch.compile(call, backend="aot_eager", fullgraph=True)(*args[:5]), function(*args))


@pytest.mark.parametrize("layout", ["dense", "varlen", "paged"])
def test_autocast_takes_sinks_and_masks_of_the_other_16_bit_dtype(layout):
    function, args = packed_call(ON_A_CPU, [3, 4], [9, 5], 16 if layout == "paged" else None)
    extras = {"sinks": torch.randn(2).half()}
    if layout == "dense":
        function, args = fv.attention, [*torch.randn(3, 1, 2, 5, 8)]
        extras["mask"] = torch.randn(5, 5).half()
    operands = [each.half() for each in args[:3]]
    with torch.autocast("cpu", torch.bfloat16):
        result = function(*operands, *args[3:], **extras)
    widened = {name: each.float() for name, each in extras.items()}
    assert torch.equal(result, function(*[each.bfloat16() for each in operands], *args[3:], **widened))


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (4, 9), (9, 9), (9, 4)])
@pytest.mark.parametrize("window", [(2, 0), (0, None), (None, 1)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_a_lower_right_mask_counts_the_window_from_the_end(queries, keys, window):
    q, (k, v) = torch.randn(queries, 2, 8), torch.randn(2, keys, 2, 8)
    operands = [each.transpose(0, 1)[None] for each in (q, k, v)]
    result = fv.attention(*operands, causal_lower_right(queries, keys), window=window)
    expected = oracle.one_sequence(q, k, v, keys - queries, causal=True, window=window)
    torch.testing.assert_close(result[0].transpose(0, 1), expected.float())


def test_the_examples_in_the_docs_run():
    _, *examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/attention.md").read_text(), re.DOTALL)
    names = {}
    for example, tokens in zip(examples, (300, 6), strict=True):
        exec(example, names)
        assert names["out"].shape == (tokens, 8, 64) and names["out"].isfinite().all()


def test_the_operator_takes_the_new_arguments_last():
    q, sinks = torch.randn(1, 2, 9, 8), torch.randn(2, requires_grad=True)
    arguments = (q, q, q, None, False, None, "auto", None)
    assert torch.equal(torch.ops.fused_vendor.attention(*arguments), fv.attention(q, q, q))
    expected = fv.attention(q, q, q, sinks=sinks, window=(3, None))
    result = torch.ops.fused_vendor.attention(*arguments, sinks, 3)
    assert torch.equal(result, expected)
    assert torch.equal(*[torch.autograd.grad(each.sum(), sinks)[0] for each in (result, expected)])


Q, ROWS, CACHE = torch.zeros(5, 4, 8), torch.zeros(7, 2, 8), torch.zeros(3, 16, 2, 8)
OFFSETS, TABLE = torch.zeros(3, dtype=torch.int32), torch.zeros(2, 4, dtype=torch.int32)


def varlen(k=ROWS, v=ROWS, of_q=OFFSETS, of_k=OFFSETS, hint=5, **options):
    return fv.varlen_attention(Q, k, v, of_q, of_k, hint, 7, **options)


def paged(k=CACHE, v=CACHE, table=TABLE, lengths=OFFSETS[:2], **options):
    return fv.paged_attention(Q, k, v, table, OFFSETS, lengths, 5, **options)


MISTAKES = {
    "window must be a pair": lambda: fv.attention(Q, Q, Q, window=128),
    "window must be an integer": lambda: paged(window=(1.5, 0)),
    "window must be at least 0 on each side, or None": lambda: varlen(window=(-1, -1)),
    "softcap must be None, or from": lambda: paged(softcap=0),
    "softcap must be None": lambda: fv.attention(Q, Q, Q, softcap=float("nan")),
    "scale must be finite in float32": lambda: varlen(scale=-1e39),
    "sinks must have shape [4]": lambda: varlen(sinks=torch.zeros(2)),
    "sinks must have shape [1]": lambda: fv.attention(Q, Q, Q, sinks=torch.zeros(5)),
    "k must have shape [7, 2, 8]": lambda: varlen(k=ROWS[..., :4]),
    "v must have shape [7, 2, 8]": lambda: varlen(v=ROWS[:6]),
    "k must have a number of heads that divides 4": lambda: varlen(*torch.zeros(2, 7, 3, 8)),
    "cu_seqlens_q must have dtype int32": lambda: varlen(of_q=OFFSETS.long()),
    "cu_seqlens_q must have shape [sequences + 1]": lambda: varlen(of_q=OFFSETS[:0]),
    "cu_seqlens_k must have shape [3]": lambda: varlen(of_k=OFFSETS[:2]),
    "max_seqlen_q must be at least 0": lambda: varlen(hint=-1),
    "max_seqlen_q must be an integer, got None": lambda: varlen(hint=None),
    "max_seqlen_q must be an integer, got a tensor on": lambda: varlen(hint=OFFSETS[0].to("meta")),
    "k_cache must have shape [pages, page size, Hkv, D]": lambda: paged(k=ROWS),
    "v_cache must have shape [3, 16, 2, 8]": lambda: paged(v=CACHE[:, :8]),
    "block_table must have shape [2, 4]": lambda: paged(table=TABLE[:1]),
    "seqlens_k must have shape [2]": lambda: paged(lengths=OFFSETS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_even_after_good_calls(message):
    varlen(), paged()
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(message)}"):
        MISTAKES[message]()
