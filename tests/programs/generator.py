"""Makes a program from its number: a model, and a `run` that calls it, changes it and calls it again."""

import random
import textwrap

from tests.programs.fragments import CALMER, FRAGMENTS
from tests.programs.writer import Writer

# The last three are the back end. Its graph is run as it is, after AOTAutograd, or by Inductor.
ENTRIES = {"optimize": 100, "backend": 95, "backend-aot": 4, "backend-inductor": 1}
# Each with the way to its hidden state.
RESULTS = [
    ("{t}, kept", "[0]"),
    ("[{t}, *kept]", "[0]"),
    ("Pair({t}, kept)", ".hidden"),
    ("Pair({t}, Pair(None, tuple(kept)))", ".hidden"),
    ("Record({t}, kept)", ".hidden"),
    ("dict(hidden={t}, kept=kept)", "['hidden']"),
    ("OrderedDict(hidden={t}, kept=kept)", "['hidden']"),
    ("SimpleNamespace(hidden={t}, kept=kept)", ".hidden"),
]
MODES = {
    "torch.no_grad()": 10,
    "torch.inference_mode()": 7,
    "torch.no_grad(), torch.autocast('cpu', torch.bfloat16)": 2,
    "torch.enable_grad()": 2,
}
INPUTS = {
    "torch.randn(2, B, T, 16, dtype=dtype).unbind()": 2,
    "torch.randn(B, T, 16, dtype=dtype), torch.randn(B, T, 16, dtype=dtype)": 8,
    "torch.randn(T, B, 16, dtype=dtype).transpose(0, 1), torch.randn(B, T, 16, dtype=dtype)": 4,
    "torch.randn(B, 16, T, dtype=dtype).mT, torch.randn(B, T, 32, dtype=dtype)[..., ::2]": 1,
    "[torch.randn(B, T, 16, dtype=dtype)] * 2": 2,
    "(whole := torch.randn(B, T, 16, dtype=dtype)), whole[:]": 1,
    "(whole := torch.randn(B, T + 1, 16, dtype=dtype))[:, 1:], whole[:, :T]": 1,
}
MODEL_CHANGES = [
    "model.train()",
    "block.index += 1",
    "model.requires_grad_(False)",
    "model.load_state_dict({key: each * 2 for key, each in model.state_dict().items()}, assign=True)",
]
GLOBAL_HOOK = "nn.modules.module.register_module_forward_hook(lambda _, args, __: seen.append(args[0]))"
TEMPLATE = """\
import math
from collections import OrderedDict
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.parts import Doubled, Pair, Record, halves, matrix, neighbours, varied, vector

ENTRY = {entry!r}


{classes}class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.count, self.total = index, 0, nn.Buffer(torch.zeros(()))
{members}

    def forward(self, x, y, more=False, gain=1.0):
        B, T, kept = x.shape[0], x.shape[1], []
{lines}


{stack}def run(prepare, call, seen):
    dtype, B, T = torch.{dtype}, {batch}, {length}
{steps}


if __name__ == "__main__":
    from tests.programs.trial import check

    print(check(open(__file__).read()))
"""
STACK = """\
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range({count})))

    def forward(self, x, y, more=False, gain=1.0):
        results = []
        for block in self.blocks:
            results.append(block(x, y, more, gain=gain))
            x = results[-1]{to_hidden}
        return results


"""


def _weighted(chance, weights):
    return chance.choices([*weights], [*weights.values()])[0]


def _indented(lines, depth):
    return textwrap.indent("\n".join(lines), "    " * depth)


def _write_forward(w, fragments):
    """Returns the way from its result to the hidden state."""
    risk = w.risk
    for _ in range(fragments):
        fragment = _weighted(w.chance, FRAGMENTS)
        w.say(f"# {fragment.__name__}")
        w.risk = risk * CALMER.get(fragment, 1)
        w.values.append(fragment(w, w.disguised(w.values[-1])))
    if w.happens(w.risk):
        w.disturb()
    if w.happens(0.15):
        with w.under(f"if {w.condition()}:"):
            w.say(f"kept.append({w.one_of(*w.live[2:] or w.live)})")
    result, to_hidden = w.one_of(*RESULTS)
    if not any("kept" in line for line in w.lines) and w.happens(0.6):
        result, to_hidden = "{t}", ""
    w.say(f"return {result.format(t=w.values[-1])}")
    return to_hidden


class _Calls:
    """Writes the body of `run`."""

    def __init__(self, w, entry):
        self.w, self.sees_new_hooks = w, entry == "optimize"
        self.mode, self.inputs = _weighted(w.chance, MODES), _weighted(w.chance, INPUTS)
        self.arguments = self._arguments() if w.happens(0.3) else ""

    def _arguments(self):
        return "".join(
            {"more": ", more=True", "gain": ", gain=1.5"}[each] for each in sorted(self.w.arguments)
        )

    def call(self):
        return [f"with {self.mode}:", f"    x, y = {self.inputs}", f"    call(fused, x, y{self.arguments})"]

    def change(self):
        w = self.w
        kinds = {"member": 12 * bool(w.changes), "hook": 3 * bool(w.hooks and self.sees_new_hooks)}
        kinds |= {"arguments": 12 * bool(w.arguments), "batch": 8 * (not w.has_one_batch_size)}
        kind = _weighted(w.chance, kinds | {"mode": 1, "inputs": 1, "length": 1, "model": 2, "nothing": 1})
        if kind == "arguments":
            self.arguments = "" if self.arguments else self._arguments()
        elif kind == "mode":
            self.mode = _weighted(w.chance, MODES)
        elif kind == "inputs":
            self.inputs = _weighted(w.chance, INPUTS)
        elif kind == "hook" and w.happens(0.15):
            self.mode += f", {GLOBAL_HOOK}"
        elif kind in ("member", "hook"):
            return [w.one_of(*w.changes if kind == "member" else w.hooks)]
        elif kind == "model":
            cast = f"model.to(dtype := torch.{w.one_of('bfloat16', 'float32', 'float64')})"
            return [w.one_of(cast, cast, *MODEL_CHANGES)]
        return {"length": [f"T = {w.one_of(1, 5, 7)}"], "batch": [f"B = {w.one_of(0, 1, 2)}"]}.get(kind, [])


def entry_of(number):
    return _weighted(random.Random(f"entry {number}"), ENTRIES)


def generate(number):
    """The program's source."""
    chance = random.Random(number)
    entry = entry_of(number)
    # Each further block or call costs a trace. For the back end, they mostly test Dynamo.
    often = 4 if entry == "optimize" else 1
    blocks = _weighted(chance, {0: 16, 1: 1, 2: often})
    w = Writer(chance, chance.choice([0, 0.05, 0.1, 0.2, 0.3, 0.4]), has_one_batch_size=chance.random() < 0.9)
    to_hidden = _write_forward(w, _weighted(chance, {1: 34, 2: 5 * (blocks < 2), 3: blocks < 2}))

    steps = [f"model = varied({'Stack()' if blocks else 'Block(1)'}).to(dtype).eval()"]
    steps += [f"block = model.blocks[{chance.randrange(blocks)}]" if blocks else "block = model"]
    steps += [w.one_of(*w.hooks)] if w.hooks and w.happens(0.06) else []
    calls = _Calls(w, entry)
    steps += ["fused = prepare(model)"]
    if entry == "optimize" and w.happens(0.15):  # this one costs no second trace
        steps += calls.change()
    steps += calls.call()
    for _ in range(_weighted(chance, {0: 28, 1: 4 * often, 2: often / 2})):
        steps += calls.change() + calls.call()
    return TEMPLATE.format(
        entry=entry,
        classes="".join(f"{each}\n\n\n" for each in w.classes),
        members=_indented(w.members, 2),
        lines=_indented(w.lines, 2),
        stack=STACK.format(count=blocks, to_hidden=to_hidden) if blocks else "",
        dtype=_weighted(chance, {"float32": 17, "bfloat16": 2, "float16": 1}),
        batch=2 if w.has_one_batch_size else chance.choice([0, 0, 1, 2]),
        length=chance.choice([1, 2, 3, 4, 4, 4]),
        steps=_indented(steps, 1),
    )
