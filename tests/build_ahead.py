"""Compiles the C++ kernels that the GPU tests launch on an H100. It needs no GPU.

It rehearses those tests on tensors that hold no data, notes each kernel that they ask for, and then builds
them all in parallel. A test that cannot be rehearsed to its end builds the rest of its kernels when it runs.
Other arguments go to pytest, and choose among the tests.
"""

import argparse
import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fused_vendor import build
from fused_vendor.backends import CPP_BACKENDS
from fused_vendor.build.jobs import usable_cores
from fused_vendor.cli import console
from fused_vendor.cli.build import specs_for
from fused_vendor.core import device
from fused_vendor.tools import accuracy
from tests import support

# Triton compiles for itself. cuBLASLt, whole models and long loops take only the usual kernels.
SELECTION = ["-m", "gpu", "-k", "not (triton or cublaslt or chained or stale_rows)"]
SKIPPED_FOLDERS = ("build", "compile", "fuzz", "models", "programs")
ACCEPTS_ALL = SimpleNamespace(violation=lambda *_: None)


class EveryCheckPasses(TorchFunctionMode):
    """Tensors with no data cannot be compared, and a test must get past that to reach its next kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.equal, torch.allclose, torch.Tensor.__bool__) and args[0].is_meta:
            return True
        if function is torch.Tensor.__float__ and args[0].is_meta:
            return 0.0
        return function(*args, **(kwargs or {}))


class Rehearsal:
    """A pytest plugin that rehearses one slice of the tests."""

    def __init__(self, share):
        self.share, self.specs = share, {}

    def note(self, specs):
        self.specs |= dict.fromkeys(specs)

    def launcher(self, spec, params, *, inputs, outputs, **options):
        self.note([spec])

        def run(*given):
            results = list(given[len(inputs) :])
            for shape, dtype in list(outputs.values())[len(results) :]:
                sizes = (*given[0].shape[:-1], *shape[1:]) if ... in shape else shape
                results.append(torch.empty(sizes, dtype=dtype, device="meta"))
            return results[0] if len(results) == 1 else tuple(results)

        return run

    @contextlib.contextmanager
    def installed(self):
        facts_of = device.facts_of

        def as_on_an_h100(place):
            return support.H100 if place.type == "meta" else facts_of(place)

        def yardsticks(reference, arguments, *_):
            return [ACCEPTS_ALL for _ in accuracy.as_tuple(reference(*arguments))]

        def check(target, *args, **kwargs):
            return target.run(*args, **kwargs)

        users = [each for each in sys.modules.values() if "facts_of" in getattr(each, "__dict__", {})]
        with contextlib.ExitStack() as stack:
            for patch in [
                *[mock.patch.object(module, "facts_of", as_on_an_h100) for module in users],
                mock.patch.multiple(build, launcher=self.launcher, ensure=self.note, load_library=None),
                mock.patch.object(build, "refitted", lambda run, *_: run),
                mock.patch.multiple(support, GPU="meta", run_python=None),
                mock.patch.object(support.Target, "check", check),
                mock.patch.object(accuracy, "yardsticks", yardsticks),
                mock.patch.object(torch.testing, "assert_close", lambda *_, **__: None),
            ]:
                stack.enter_context(patch)
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.share]
        for item in items:
            item.own_markers = [each for each in item.own_markers if each.name != "skip"]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        # A test stops where it needs data or a driver. Reporting that would take longer than the test.
        with contextlib.suppress(Exception, pytest.fail.Exception), EveryCheckPasses():
            yield


def rehearsed(arguments, share):
    rehearsal, log = Rehearsal(share), io.StringIO()
    skipped = [f"--ignore={support.ROOT / 'tests' / name}" for name in SKIPPED_FOLDERS]
    with rehearsal.installed(), contextlib.redirect_stdout(log):
        status = pytest.main(["-q", "-pno:cacheprovider", *SELECTION, *skipped, *arguments], [rehearsal])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise console.CommandError(f"the tests could not be rehearsed:\n{log.getvalue()}")
    return list(rehearsal.specs)


def of_the_fuzzer():
    """It needs data, but its calls can be drawn without running them."""
    from tests.fuzz.calls import Case, backends_of, draw
    from tests.fuzz.fp8 import ALL_OPS
    from tests.fuzz.test_short_run import case_count

    for op in ALL_OPS.values():
        for backend in filter(CPP_BACKENDS.__contains__, backends_of(op)):
            for number in range(case_count(backend)):
                for each, problem, config in draw(Case(op.name, backend, number), support.H100).stages:
                    yield from each.builds(problem, config)


def usual():
    """What `python -m fused_vendor build` makes."""
    for backend, dtype in itertools.product(CPP_BACKENDS, support.HALF_DTYPES):
        yield from specs_for(backend, dtype, support.H100, [])


@console.command(build.BuildError)
def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.build_ahead", description=__doc__)
    parser.add_argument("--list", action="store_true", help="print the kernels' names, and build nothing")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes that rehearse")
    arguments, for_pytest = parser.parse_known_args(argv)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        shares = [slice(first, None, arguments.jobs) for first in range(arguments.jobs)]
        found = pool.map(functools.partial(rehearsed, for_pytest), shares)
        others = [] if for_pytest else [*of_the_fuzzer(), *usual()]
        specs = dict.fromkeys(itertools.chain(*found, others))
    if arguments.list:
        print(*sorted(spec.name for spec in specs), sep="\n")
    else:
        libraries = build.ensure([build.BINDING, *specs])
        print(f"{len(libraries)} libraries are ready in {libraries[-1].parent}")


if __name__ == "__main__":
    raise SystemExit(main())
