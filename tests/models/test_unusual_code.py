"""Code that could notice a trace, or take a branch that the trace did not, behaves as it does without one."""

import collections
import contextlib
import dataclasses
import functools
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fused_vendor as fv

Pair = collections.namedtuple("Pair", "first second")
POSITIONS = {}


@dataclasses.dataclass
class Record:
    first: torch.Tensor
    second: torch.Tensor


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(4, 16)

    def __getitem__(self, index):
        return self.rows.weight[index]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.table, self.empty = nn.Linear(16, 16), Table(), nn.Sequential()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.net = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
        self.tanh = self.same_tanh = nn.Tanh()
        self.state, self.flag, self.cached = types.SimpleNamespace(), False, None
        self.recent, self.order = collections.deque(maxlen=2), collections.OrderedDict.fromkeys((1, 2, 3))
        self.origin = [type(self)]
        self.closure = lambda x: self.with_cache(x)

    def with_cache(self, x):
        if self.cached is None:
            self.cached = torch.ones_like(x[0])
        return x + self.cached


def last_by_identity(self, x):
    x = F.gelu(self.a(x))
    for layer in self.layers:
        x = layer(x) if layer is self.layers[-1] else layer(x).sin()
    return x


def last_by_equality(self, x):
    x = F.gelu(self.a(x))
    for layer in self.layers:
        x = layer(x) if layer == self.layers[-1] and layer in {*self.layers} else layer(x).sin()
    return x


def tied_modules(self, x):
    return F.gelu(self.a(x)) * (1 if self.tanh is self.same_tanh else 2)


def exact_type(self, x):
    return F.gelu(self.a(x)) * (1 if type(self.tanh) is nn.Tanh else 2)


def empty_container(self, x):
    return F.gelu(self.a(x)) * (1 if self.empty else 2)


def sliced_sequential(self, x, turned=False):
    return self.net[:-1](F.gelu(self.a(x))) if turned else self.net(F.gelu(self.a(x)))


def own_indexing(self, x):
    return F.gelu(self.a(x)) * self.table[1]


def in_a_dataclass(self, x):
    return Record(hidden := self.a(x), F.gelu(hidden))


def returned_on_a_flag(self, x, turned=False):
    hidden = self.a(x)
    return Pair(hidden, F.gelu(hidden)) if turned else F.gelu(hidden)


def stored_in_an_object(self, x):
    self.state.hidden = hidden = self.a(x)
    return F.gelu(hidden)


def overwritten_on_a_flag(self, x, turned=False):
    hidden = self.a(x)
    if turned:
        x.mul_(2)
    return x + hidden


def overwritten_on_a_keyword(self, x, **kwargs):
    hidden = self.a(x)
    if kwargs.get("turned"):
        x.mul_(2)
    return x + hidden


def overwritten_on_a_setting(self, x):
    hidden = self.a(x)
    if self.flag:
        x.mul_(2)
    return x + hidden


def cache_behind_a_closure(self, x):
    return F.gelu(self.a(self.closure(x)))


def cache_in_the_class(self, x):
    return F.gelu(self.a(x + self.__class__.shared.setdefault("ones", torch.ones_like(x[0]))))


def cache_in_a_global(self, x):
    return F.gelu(self.a(x + POSITIONS.setdefault(x.device, torch.full((16,), 0.1, dtype=x.dtype))))


def asks_whether_it_is_compiled(self, x):
    return F.gelu(self.a(x)) * (2 if torch.compiler.is_compiling() else 1)


def catches_a_wrong_width(self, x, turned=False):
    try:
        return F.gelu(self.a(x[:, : 8 if turned else 16]))
    except RuntimeError:
        return x


def catches_a_wrong_index(self, x, turned=False):
    hidden = F.gelu(self.a(x))
    try:
        return hidden + self.table.rows(torch.full((5,), 9 if turned else 1))
    except IndexError:
        return hidden


def branches_on_a_value(self, x, turned=False):
    hidden = self.net(x)
    return hidden if (x.sum() > 1e6) != turned else -hidden


def is_viewed_afterwards(self, x):
    pixels = x.view(1, 5, 4, 4).repeat(2, 1, 1, 4).permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)
    return (pixels + self.a(pixels)).permute(0, 3, 1, 2).view(2, -1)


def fails_while_autocast_is_on(self, x, turned=False):
    hidden = self.net(x)
    with contextlib.suppress(IndexError), torch.autocast("cpu"):
        hidden = hidden + self.table.rows(torch.full((5,), 9 if turned else 1))
    return self.a(hidden)


def fails_after_a_write(self, x, turned=False):
    hidden = self.net(x.mul_(2))
    try:
        return hidden + self.table.rows(torch.full((5,), 9 if turned else 1))
    except IndexError:
        return hidden


@functools.lru_cache
def noise(width):
    return torch.randn(width)


def reads_a_cached_function(self, x):
    return self.net(x) + noise(16)


def reads_the_environment(self, x):
    return self.net(x) * float(os.environ.get("FACTOR", "1"))


def keeps_the_last_two(self, x):
    self.recent.append(self.net(x))
    return sum(self.recent)


def orders_a_table(self, x):
    self.order.move_to_end(next(iter(self.order)))
    return self.net(x) * next(iter(self.order))


def falls_back_while_an_entry_is_missing(self, x):
    try:
        factor = self.factors["first"]
    except KeyError:
        factor = 1
    return self.net(x) * factor


SETTINGS = types.ModuleType("settings")


def reads_a_setting_that_may_be_absent(self, x):
    return self.net(x) * getattr(SETTINGS, "first", 1)


def draws_in_python(self, x):
    return self.net(x) * random.random()


def counts_in_its_class(self, x):
    type(self).count += 1
    return self.net(x) * self.origin[0].count


FORWARDS = [
    *(fails_while_autocast_is_on, fails_after_a_write, reads_a_cached_function, reads_the_environment),
    *(falls_back_while_an_entry_is_missing, reads_a_setting_that_may_be_absent, draws_in_python),
    *(keeps_the_last_two, orders_a_table, counts_in_its_class),
    *(last_by_identity, last_by_equality, tied_modules, exact_type, empty_container, sliced_sequential),
    *(own_indexing, in_a_dataclass, returned_on_a_flag, stored_in_an_object, overwritten_on_a_flag),
    *(overwritten_on_a_keyword, overwritten_on_a_setting, cache_behind_a_closure, cache_in_the_class),
    *(cache_in_a_global, asks_whether_it_is_compiled, catches_a_wrong_width, catches_a_wrong_index),
    *(branches_on_a_value, is_viewed_afterwards),
]


@pytest.mark.parametrize("forward", FORWARDS, ids=lambda each: each.__name__)
def test_a_block_computes_what_it_did_before_and_after_its_branch_turns(forward, calls, monkeypatch):
    takes_a_flag = "turned" in (*forward.__code__.co_varnames, *forward.__code__.co_consts)

    def outcome(is_optimized):
        torch.manual_seed(0)
        POSITIONS.clear()
        noise.cache_clear()
        random.seed(0)
        model, found = type("Model", (Block,), {"forward": forward, "shared": {}, "count": 0})().eval(), []
        if is_optimized:
            fv.optimize(model)
        for turned in (False, True, False):
            model.flag, model.factors = turned, {"first": 3} if turned else {}
            vars(SETTINGS).pop("first", None)
            vars(SETTINGS).update(model.factors)
            monkeypatch.setenv("FACTOR", str(1 + turned))
            with torch.inference_mode():
                result = model(x := torch.randn(5, 16), **{"turned": turned} if takes_a_flag else {})
            found += [
                type(result),
                x,
                vars(result) if isinstance(result, Record) else result,
                {**vars(model.state)},
            ]
        return tree_leaves(found)

    results, expected = outcome(is_optimized=True), outcome(is_optimized=False)
    assert [*map(type, results)] == [*map(type, expected)]
    # These cannot run whole, and have no part that could be fused alone.
    left = (exact_type, stored_in_an_object, counts_in_its_class, cache_in_the_class)
    assert calls or forward in (*left, catches_a_wrong_width, catches_a_wrong_index)
    for result, wanted in zip(results, expected, strict=True):
        assert result is wanted if isinstance(wanted, type) else torch.allclose(result, wanted, atol=1e-5)


def compares_modules(self, x):
    return self.net(x) * (1 if self.first is self.second else 2)


def appends_and_counts(self, x):
    self.first.append(self.first.pop() + 1)
    return self.net(x) * self.second[0]


def fills_a_table(self, x):
    self.first["factor"] = 3
    return self.net(x) * self.second["factor"]


def fills_a_table_in_order(self, x):
    for key in self.first:
        self.first[key] = 3
    return self.net(x) * sum(self.second.values())


def sets_an_attribute(self, x):
    self.first.factor = 3
    return self.net(x) * getattr(self.second, "factor", 1)


@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (compares_modules, nn.Tanh),
        (compares_modules, lambda: nn.Parameter(torch.ones(1))),
        (compares_modules, list),
        (appends_and_counts, lambda: [1]),
        (fills_a_table, lambda: {"factor": 1}),
        (fills_a_table_in_order, lambda: {"factor": 1}),
        (fills_a_table_in_order, lambda: collections.OrderedDict(factor=1)),
        (sets_an_attribute, nn.Tanh),
        (sets_an_attribute, lambda: Record(None, None)),
    ],
)
@torch.no_grad()
def test_two_objects_may_become_one_and_part_again(forward, make, calls):
    model, x = type("Model", (Block,), {"forward": forward})().eval(), torch.randn(3, 16)
    report = fv.optimize(model)
    for are_one in (False, True, False):
        found = []
        for call in (model, functools.partial(forward, model)):
            model.first = make()
            model.second = model.first if are_one else make()
            found.append(call(x))
        torch.testing.assert_close(*found)
    assert calls and not report.skipped


@torch.no_grad()
def test_one_unbound_method_may_replace_another(calls):
    def forward(self, x):
        return self.step(self.net(x))

    model, x = type("Model", (Block,), {"forward": forward})().eval(), torch.randn(3, 16)
    fv.optimize(model)
    for model.step in (torch.Tensor.relu, torch.Tensor.tanh, torch.Tensor.__abs__, torch.Tensor.__neg__):
        torch.testing.assert_close(model(x), forward(model, x))
    assert calls


@torch.no_grad()
def test_keywords_keep_their_order():
    def forward(self, x, **parts):
        return torch.cat([self.net(x), *parts.values()])

    model, (x, a, b) = type("Model", (Block,), {"forward": forward})().eval(), torch.randn(3, 2, 16)
    fv.optimize(model)
    assert torch.equal(model(x, a=a, b=b)[2:4], a) and torch.equal(model(x, b=b, a=a)[2:4], b)


class Registered(nn.Sequential):
    known = None

    def __init_subclass__(cls):
        Registered.known = cls


class Wide(Registered):
    pass


class ByClass(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Wide(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x) if type(layer) is Wide else layer(x)
        return x


@torch.no_grad()
def test_code_that_asks_for_a_class_gets_the_models_own(calls):
    model, x = ByClass().eval(), torch.randn(3, 8)
    expected = model(x)
    fv.optimize(model)
    torch.testing.assert_close(model(x), expected)
    assert fv.optimize(model.layers[0]).share and Registered.known is Wide


class Numbered(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.fc, self.layer_idx = nn.Linear(16, 16), layer_idx

    def forward(self, x):
        hidden = self.fc(x)
        if self.layer_idx > 0:
            x *= 0.5
        return x + hidden


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_blocks_of_one_class_may_take_different_branches(mode, calls):
    model, x = nn.ModuleList(map(Numbered, range(3))).eval(), torch.randn(2, 6, 16)
    with mode():
        expected = [each(x.clone()) for each in model]
        fv.optimize(model)
        torch.testing.assert_close([each(x.clone()) for each in model], expected)
    assert ["residual" in given for _, _, given in calls] == [True, False, False]


@torch.no_grad()
def test_a_norms_settings_may_change_after_its_first_call(calls):
    rms, centred = models = nn.ModuleList([nn.RMSNorm(16), nn.LayerNorm(16, bias=False)]).eval()
    x = 0.1 * torch.randn(5, 16)
    fv.optimize(models)
    rms(x), centred(x)
    rms.eps, centred.bias = 1e-2, nn.Parameter(torch.randn(16))
    torch.testing.assert_close(rms(x), F.rms_norm(x, [16], eps=1e-2))
    torch.testing.assert_close(centred(x), F.layer_norm(x, [16], bias=centred.bias))
    assert len(calls) == 4


class Norm(nn.Module):
    def __init__(self, width=16, layer_norm=True):
        super().__init__()
        self.gain, self.layer_norm = nn.Parameter(torch.randn(width)), layer_norm


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def eps_by_dtype(self, x):
    return self.gain * rms(x, torch.finfo(x.dtype).eps)


def always_bfloat16(self, x):
    return (self.gain * rms(x)).to(torch.bfloat16)


def other_formula_for_matrices(self, x):
    return self.gain * (rms(x) if x.dim() > 2 else x)


def finds_its_dimension(self, x):
    return self.gain * rms(x) if x.shape[-1] == 16 else (self.gain * rms(x.mT)).mT


def can_be_turned_off(self, x):
    return self.gain * rms(x) if self.layer_norm else x


@pytest.mark.parametrize(
    ("forward", "width", "shape"),
    [
        (eps_by_dtype, 16, (5, 16)),
        (always_bfloat16, 16, (5, 16)),
        (other_formula_for_matrices, 16, (5, 16)),
        (finds_its_dimension, 16, (16, 5)),
        (can_be_turned_off, 16, (5, 16)),
        (lambda self, x: self.gain * rms(x), 1, (5, 16)),
    ],
)
@torch.no_grad()
def test_a_norm_keeps_its_branches(forward, width, shape):
    model, x = type("Model", (Norm,), {"forward": forward})(width).eval(), 0.02 * torch.randn(shape)
    fv.optimize(model)
    model(x)
    model.layer_norm = forward is not can_be_turned_off
    torch.testing.assert_close(model(x), forward(model, x))


def test_norms_that_differ_in_one_setting_are_told_apart():
    cls = type("Model", (Norm,), {"forward": can_be_turned_off})
    assert fv.optimize(nn.Sequential(cls(), cls(layer_norm=False)).eval()).fused == {"0": "rms_norm"}
