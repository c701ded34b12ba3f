"""Batches for the native attention kernels, in any of the three layouts, and three ways to judge a result.

Whatever a call must not read holds NaN, or a page number that is out of range.
"""

import itertools
import math
from dataclasses import dataclass, field

import torch

import fused_vendor as fv
from fused_vendor.ops.packed_attention import PAGED_ATTENTION
from fused_vendor.runtime import dispatch
from tests.attention import oracle
from tests.new_lengths.calls import plans_made

CODE_BITS = 17


@dataclass(frozen=True)
class Batch:
    layout: str  # "dense", "packed" or "paged"
    lengths: list[tuple[int, int]]  # each sequence's queries and keys, which are all alike if it is dense
    heads: int = 4
    key_heads: int = 1
    width: int = 64
    dtype: torch.dtype = torch.bfloat16
    page: int = 16
    padding: int = 0  # rows that no sequence owns, before the first and after the last
    hint: int | None = None  # for max_seqlen_q, if not the truth
    options: dict = field(default_factory=dict)
    mask: torch.Tensor | None = None

    def normal(self):
        """For each sequence, q, k and v as [position, head, feature]."""
        shapes = [((q, self.heads), *[(k, self.key_heads)] * 2) for q, k in self.lengths]
        return [[torch.randn(*shape, self.width) for shape in each] for each in shapes]

    def call(self, sequences, device):
        """The op, its arguments and its keywords."""
        q, k, v = ([each.to(device, self.dtype) for each in part] for part in zip(*sequences, strict=True))
        options = {
            name: each.to(device) if torch.is_tensor(each) else each for name, each in self.options.items()
        }
        if self.layout == "dense":
            mask = None if self.mask is None else self.mask.to(device)
            cache = [torch.stack([self._padded(each, 1) for each in part])[:, 1:-1] for part in (k, v)]
            return fv.attention, (*[each.transpose(1, 2) for each in (torch.stack(q), *cache)], mask), options

        def packed(parts):
            offsets = itertools.accumulate(map(len, parts), initial=self.padding)
            return self._padded(torch.cat(parts), self.padding), _ints([*offsets], device)

        (queries, offsets), most_keys = packed(q), max(map(len, k))
        hint = self.hint or max(map(len, q))
        if self.layout == "packed":
            (keys, key_offsets), values = packed(k), packed(v)[0]
            return (
                fv.varlen_attention,
                (queries, keys, values, offsets, key_offsets, hint, most_keys),
                options,
            )
        lengths = _ints([*map(len, k)], device)
        return fv.paged_attention, (queries, *self._paged(k, v, device), offsets, lengths, hint), options

    def _padded(self, tensor, rows):
        return torch.nn.functional.pad(tensor, (0, 0, 0, 0, rows, rows), value=math.nan)

    def _paged(self, k, v, device):
        """As in vLLM, a page holds both keys and values."""
        counts = [-(-len(each) // self.page) for each in k]
        shape = (sum(counts) + 1, 2, self.page, self.key_heads, self.width)
        cache = torch.full(shape, math.nan, dtype=self.dtype, device=device)
        table = torch.randint(-(2**31), 2**31 - 1, (len(k), max(counts) + 2), dtype=torch.int32)
        shuffled = torch.randperm(len(cache))[1:].split(counts)
        for row, pages, keys, values in zip(table, shuffled, k, v, strict=True):
            row[: len(pages)], at = pages, torch.arange(len(keys))
            cache[pages[at // self.page], :, at % self.page] = torch.stack([keys, values], 1)
        return *cache.unbind(1), table.to(device)


def _ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def native(function, args, options, config):
    result = fv.explain(function, *args, **options, backend="native", config=config)
    assert result.backend == "native"
    return result.output


def check_given_result(device, backend, dtype=torch.bfloat16):
    """`paged_attention` fills a tensor that it is given, as vLLM needs, and nothing around it."""
    mixed = [(1, 50), (20, 30)]
    for lengths in ([(1, 40), (2, 9)], [(20, 30)], mixed, [*mixed, (1, 3)]):
        batch = Batch("paged", lengths, width=128, dtype=dtype)
        function, args, _ = batch.call(batch.normal(), device)
        buffer = args[0].new_full((len(args[0]) + 2, *args[0].shape[1:]), 7)
        bound, plans = dispatch.bind(PAGED_ATTENTION, *args), plans_made()
        result = dispatch.call(PAGED_ATTENTION, *bound, backend, None, out := buffer[1:-1])
        assert result is out and (buffer[[0, -1]] == 7).all()
        assert_close(out, function, args, {})
    assert plans_made() == plans


def assert_close(result, function, args, options):
    """Each weight and the result are rounded once, by half of eps. 1% more is for the sums in float32."""
    exact = oracle.of(function, *args, **options)
    size = oracle.of(function, *args[:2], args[2].abs(), *args[3:], **options)
    limit = 1.01 * torch.finfo(result.dtype).eps * size + 1e-5 * (size > 0)
    assert result.shape == exact.shape
    torch.testing.assert_close(
        result.double(), result.double().clamp(exact - limit, exact + limit), rtol=0, atol=0
    )


def check_normal(batch, device, config=None, factor=1.0):
    sequences = [[q * factor, k * factor, v] for q, k, v in batch.normal()]
    function, args, options = batch.call(sequences, device)
    assert_close(result := native(function, args, options, config), function, args, options)
    return result


def check_lookups(batch, device, config=None):
    """Each row has all its weight on one key, and must give exactly that key's value. It sees all keys."""

    def codes(positions):
        bits = positions[..., None] >> torch.arange(CODE_BITS) & 1
        return torch.nn.functional.pad(2.0 * bits - 1, (batch.width - CODE_BITS, 0))

    sequences = [
        [
            codes(torch.randint(max(1, len(k)), q.shape[:2])),
            codes(torch.arange(len(k))[:, None].expand(k.shape[:2])),
            v,
        ]
        for q, k, v in batch.normal()
    ]
    function, args, _ = batch.call(sequences, device)
    options = {"causal": False, "scale": 128.0}
    result, exact = native(function, args, options, config), oracle.of(function, *args, **options)
    torch.testing.assert_close(result, exact.to(batch.dtype), rtol=0, atol=0)


def check_census(batch, device, config=None):
    """All keys weigh the same and have a 1 in one feature, so one that is lost or counted twice shows."""
    sequences = [
        [q * 0, k, torch.eye(batch.width)[torch.arange(len(v)) % batch.width, None].expand(v.shape)]
        for q, k, v in batch.normal()
    ]
    function, args, options = batch.call(sequences, device)
    result, exact = native(function, args, options, config), oracle.of(function, *args, **options)
    torch.testing.assert_close(result.double(), exact, rtol=0.51 * torch.finfo(batch.dtype).eps, atol=0)


def check_wild_indices(layout, device, hint):
    q, (k, v) = (torch.randn(shape, device=device).bfloat16() for shape in [(30, 4, 128), (2, 5, 16, 1, 128)])
    low, high = -(2**31), 2**31 - 1
    offsets, lengths = _ints([low, 1, 3, high], device), _ints([high, low, 33], device)
    table = _ints([[high, -1, 2], [low, 7, 0], [5, 4, low]], device)
    function, args = fv.paged_attention, (q, k, v, table, offsets, lengths, hint)
    if layout == "packed":
        key_offsets = _ints([low, high, 9, high], device)
        function, args = fv.varlen_attention, (q, k[0], v[0], offsets, key_offsets, hint, 5000)
    assert_close(native(function, args, {}, None), function, args, {})


def random_mask(rng, sequences, heads, queries, keys):
    """With hidden stretches, at any alignment, and broadcast or transposed at times."""
    shape = [rng.choice([1, size]) for size in (sequences, heads, queries)]
    mask = (torch.rand(*shape, keys + 20) < rng.choice([0.02, 0.7, 1.0]))[..., rng.randrange(20) :][
        ..., :keys
    ]
    for row in mask:
        first, end = sorted(rng.randint(0, keys) for _ in range(2))
        for stretch in rng.sample([slice(first), slice(first, end), slice(end, None)], rng.randrange(3)):
            row[..., stretch] = False
    return mask.mT.contiguous().mT if rng.random() < 0.1 else mask


def random_batch(rng, most_queries, most_keys, widths=(8, 40, 64, 72, 80, 96, 128, 136, 256), dtypes=None):
    def length(most):
        return int(math.exp(rng.uniform(0, math.log(most + 1))))

    layout, count = rng.choice(["dense", "packed", "paged", "paged"]), length(40)
    key_heads, group = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 4, 7, 8, 16, 20, 40])
    if layout == "dense":
        lengths = [(length(most_queries), length(most_keys))] * min(count, 4)
    else:
        others = [
            (rng.choice([0, 1, 1, 1, length(most_queries)]), length(most_keys) - 1) for _ in range(count - 1)
        ]
        lengths = rng.sample([(length(most_queries), length(most_keys)), *others], count)
    choices = {
        "causal": rng.random() < 0.5,
        "window": tuple(rng.choice([None, 0, length(most_keys)]) for _ in range(2)),
        "softcap": rng.choice([2.0, 50.0]),
        "sinks": torch.randn(key_heads * group) * 3,
        "scale": rng.uniform(0.01, 0.5),
    }
    options = {name: each for name, each in choices.items() if rng.random() < 0.35}
    dtype = rng.choice(dtypes or [torch.bfloat16, torch.float16])
    if "sinks" in options and rng.random() < 0.5:
        options["sinks"] = options["sinks"].to(dtype)
    is_masked = layout == "dense" and rng.random() < 0.6
    return Batch(
        layout,
        lengths,
        key_heads * group,
        key_heads,
        rng.choice(widths),
        dtype,
        page=rng.choice([1, 5, 16, 16, 48, 256]),
        padding=rng.choice([0, 0, 3]),
        hint=rng.choice([None, None, None, 1, 500]),
        options=options,
        mask=random_mask(rng, len(lengths), key_heads * group, *lengths[0]) if is_masked else None,
    )
