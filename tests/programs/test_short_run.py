"""Some random programs do what their plain selves do, and their blocks are still fused."""

import itertools
import logging

import pytest
import torch

from tests.programs import trial
from tests.programs.fragments import FRAGMENTS
from tests.programs.generator import entry_of, generate

# For a fragment, the number of programs and what must run fused in some of them.
RUNS = {
    "epilogue": (16, "linear + activation", "linear + residual", "linear + scale"),
    "gated": (8, "gated_linear"),
    "norm": (8, "layer_norm", "rms_norm"),
    "qkv": (10, "_qkv_linear", "_qkv_linear_into_cache"),
    "attention": (6, "attention"),
    "rotary": (5, "_rotary"),
    "shared_mask": (1, "_summarized_attention"),
    "adapted": (1, "_adapted_linear"),
    "wide_gate": (1, "linear + residual"),
    "modulated": (1, "_modulated_norm"),
    "normed_rotary": (1, "_normed_rotary"),
    "copied_heads": (1, "attention"),
    "stem": (1, "_conv1d"),
}


@pytest.fixture(autouse=True)
def _quiet_and_forgotten():
    logging.disable(logging.ERROR)  # with a handler there, torch writes out each trace
    yield
    logging.disable(logging.NOTSET)
    torch.compiler.reset()


def rewrites_in(count, entry, text="", wanted=()):
    """Checks the first programs that hold the text, and more if need be, until the wanted ops have run."""
    numbers = (each for each in itertools.count() if entry_of(each) == entry and text in generate(each))
    rewrites = set()
    for done, number in enumerate(itertools.islice(numbers, count + 25)):
        if done >= count and rewrites >= {*wanted}:
            break
        verdict = trial.check(source := generate(number))
        if verdict.failure:
            pytest.fail(f"python -m tests.programs --program {number}\n{verdict.failure}\n{source}")
        rewrites |= {*verdict.rewrites}
    return rewrites


@pytest.mark.parametrize("fragment", [each.__name__ for each in FRAGMENTS])
@pytest.mark.parametrize("entry", ["optimize", "backend"])
def test_programs_agree_with_their_plain_selves_and_are_fused(entry, fragment):
    count, *fused = RUNS.get(fragment, (3, "linear"))
    if entry == "optimize" and fragment in ("in_a_mode", "caught"):  # it leaves a `with` or a `try` alone
        fused = []
    assert {*fused} <= rewrites_in(count, entry, f"# {fragment}\n", fused)


@pytest.mark.parametrize(("entry", "count"), [("backend-aot", 6), ("backend-inductor", 3)])
def test_programs_agree_after_torchs_own_passes(entry, count):
    assert rewrites_in(count, entry)


PROGRAM = """
import torch

ENTRY = "optimize"

class Model(torch.nn.Module):
    def forward(self, x):
        y = x.exp()
        return {wrong} if hasattr(self, "_is_wrong") else y

def run(prepare, call, seen):
    call(prepare(Model()), torch.randn(4, 64))
"""


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ("y * (1 + 1e-7)", None),
        ("y * (1 + 1e-4)", "result is off"),
        ("y.half().float()", "result is off"),
        ("y.double()", "float64"),
        ("(y,)", "tuple"),
        ("y.mT.contiguous().mT", "strides"),
        ("y.repeat(1, 2)[:, :64]", "no view can join"),
        ("x.copy_(y).clone()", "inputs.0 is off"),
        ("x.exp_()[:]", "shares memory"),
        ("setattr(self, 'calls', 1) or y", "model.calls"),
        ("y[4]", "IndexError"),
    ],
)
def test_each_kind_of_difference_is_noticed(wrong, complaint, monkeypatch):
    monkeypatch.setattr(trial.fv, "optimize", lambda model, force: setattr(model, "_is_wrong", True))
    failure = trial.check(PROGRAM.format(wrong=wrong)).failure
    assert complaint in failure if complaint else failure is None
