"""Runs a program plain and through its entry point, and says how the two differ."""

import contextlib
import itertools
import linecache
import sys
import traceback
import types
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager

import fused_vendor as fv
from fused_vendor.compile import backend
from tests.programs.counting import fused_calls
from tests.programs.observing import Notes, OtherRoundings

# A value is right if it is within one of these of the plain one.
FLOAT32_TOLERANCE = 1e-5
TIMES_OTHER_ROUNDINGS = 4
# One value that lies at the edge of a cast or of a step can decide a draw, but a fault shows in them all.
DRAWS, MOST_ROUNDINGS = 3, 16
_STEPS = {"residual": "residual", "output_scale": "scale", "cos": "rotary", "q_norm": "norm", "mask": "mask"}
_names = (f"random_program_{count}" for count in itertools.count())


@dataclass
class Verdict:
    entry: str
    failure: str | None = None
    rewrites: Counter = field(default_factory=Counter)
    raises: bool = False  # whether a call of the plain program does
    torch_differs: bool = False  # whether plain torch.compile had to be the yardstick

    def counts(self):
        return {
            "programs": 1,
            "failures": int(self.failure is not None),
            "raise when plain": int(self.raises),
            "held to torch.compile": int(self.torch_differs),
            "run a fused op": int(bool(self.rewrites)),
            **self.rewrites,
        }


@contextlib.contextmanager
def _imported(source):
    """As a module whose source can be looked up, as a user's can."""
    name = next(_names)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = f"{name}.py"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(True), module.__file__)
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[name]
        linecache.cache.pop(module.__file__, None)


class _Run:
    """One run of a program's `run`, on one draw of values."""

    def __init__(self, source, draw, prepare, around_calls=contextlib.nullcontext):
        self.notes, self.errors, self._seen, self._calls = Notes(), [], [], 0
        self._draw, self._prepare, self._around_calls = draw, prepare, around_calls
        self._has_gradients = ".data" not in source  # autograd misses such a write, and goes wrong
        self._reseed()
        with _imported(source) as module:
            self.entry = module.ENTRY
            module.run(self.prepare, self.call, self._seen)

    def _reseed(self):
        torch.default_generator.manual_seed(self._draw * 100 + self._calls)

    def prepare(self, model):
        self._model, prepared = model, self._prepare(model)
        self._reseed()
        return prepared

    def call(self, model, *args, **kwargs):
        self._calls += 1
        path, result = f"call {self._calls}:", None
        self.notes.facts[f"{path} raises"] = None
        try:
            with self._around_calls():
                result = model(*args, **kwargs)
        except Exception as error:
            self.notes.facts[f"{path} raises"] = type(error).__name__
            self.errors.append("".join(traceback.format_exception(error, limit=-3))[-1500:])
        self.notes.add(f"{path} inputs", args)
        self.notes.add_model(f"{path} model", self._model)
        self.notes.add(f"{path} result", result)
        self.notes.add(f"{path} hooks saw", self._seen)
        if self._has_gradients and torch.is_grad_enabled():
            with self._around_calls():
                self.notes.add_gradients(f"{path} the gradient of", self._model, result)
        self.notes.add(f"{path} next random number", torch.rand(()).item())
        self._reseed()


def _optimized(model):
    fv.optimize(model, force=True)
    return model


@contextlib.contextmanager
def _preparation(entry, rewrites=True):
    """Inductor takes a second for each graph, so most graphs go to a stand-in."""

    def compiled(model):
        options = {"fallback_by_default": True, "fallback_random": True}  # the first spares the C++ compiler
        if rewrites:
            return torch.compile(model, backend=backend, options=options | {"fused_vendor.force": True})
        return torch.compile(model, options=options)

    def stand_in(self, module, inputs, **settings):
        return aot_eager(module, inputs) if entry == "backend-aot" else module.forward

    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        # Dynamo would flush the CPU's caches to time its guards, which takes as long as a short trace.
        stack.enter_context(mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *given: 0.0))
        if entry == "optimize":  # with dynamic sizes, this cache costs a short trace more than it saves
            stack.enter_context(torch._dynamo.config.patch(fake_tensor_cache_enabled=False))
        elif entry != "backend-inductor":
            stack.enter_context(mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", stand_in))
        yield _optimized if entry == "optimize" else compiled


def _different_value(source, draw, ours, expected):
    far = {}
    for path, value in expected.values.items():
        tolerance = max(FLOAT32_TOLERANCE, torch.finfo(value.dtype).eps) if value.is_floating_point() else 0
        # An overflow on the way may be one that a fused op does not have.
        if (distance := ours.distance(expected, path)) > tolerance and value.isfinite().all():
            far[path] = distance
    for seed in range(MOST_ROUNDINGS):
        if far:
            mode = OtherRoundings(seed)
            other = _Run(source, draw, lambda model: model, lambda mode=mode: mode).notes
            far = {p: d for p, d in far.items() if d > TIMES_OTHER_ROUNDINGS * other.distance(expected, p)}
    return next((f"{path} is off by {each:.2g} of its largest value" for path, each in far.items()), None)


def _kinds(call):
    yield call.op
    yield from (
        f"{call.op} + {step}" for name, step in _STEPS.items() if name in call.tensors and step not in call.op
    )
    if call.op == "linear" and any(isinstance(each, str) for each in call.options):
        yield "linear + activation"


def _check_draw(source, draw):
    """Also tells whether the failure, if there is one, is in the values alone."""
    plain = _Run(source, draw, lambda model: model)
    verdict = Verdict(plain.entry, raises=bool(plain.errors))
    with _preparation(plain.entry) as prepare, fused_calls() as calls:
        ours = _Run(source, draw, prepare)
    verdict.rewrites.update({kind for call in calls for kind in _kinds(call)})

    def difference(expected):
        fact = ours.notes.different_fact(expected)
        return fact or _different_value(source, draw, ours.notes, expected), not fact

    verdict.failure, is_in_values = difference(plain.notes)
    if verdict.failure and plain.entry != "optimize":
        with _preparation(plain.entry, rewrites=False) as prepare:
            of_torch = _Run(source, draw, prepare).notes
        if difference(of_torch)[0] is None:
            verdict.failure, verdict.torch_differs = None, True
    if verdict.failure and not is_in_values:
        verdict.failure = "\n".join([verdict.failure, *ours.errors[-1:]])
    return verdict, is_in_values


def check(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "fused_vendor ran")  # the plain code would hide a graph that fails
        for draw in range(DRAWS):
            verdict, is_in_values = _check_draw(source, draw)
            if not (verdict.failure and is_in_values):
                break
    return verdict
