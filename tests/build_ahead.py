"""Compiles the C++ and Triton kernels that the GPU tests launch on an H100. It needs no GPU.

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
from tqdm import tqdm

from fused_vendor import build
from fused_vendor.backends import CPP_BACKENDS
from fused_vendor.backends.triton import launch
from fused_vendor.backends.triton.calls import KernelCall
from fused_vendor.build.jobs import usable_cores
from fused_vendor.cli import console
from fused_vendor.cli.build import specs_for
from fused_vendor.core import device, torch_private
from fused_vendor.tools import accuracy
from tests import support

# cuBLASLt, whole models and long loops take only the usual kernels.
SELECTION = ["-m", "gpu", "-k", "not (cublaslt or chained or stale_rows)"]
SKIPPED_FOLDERS = ("build", "compile", "fuzz", "models", "programs")
NO_ERROR = SimpleNamespace(norm=0.0, worst=0.0)
ACCEPTS_ALL = SimpleNamespace(violation=lambda *_: None, errors=lambda _: NO_ERROR, eager=NO_ERROR)
# For the calls that need a tensor's values. With nothing found, a reference's loop ends at once.
MADE_UP = {
    **dict.fromkeys((torch.equal, torch.allclose, torch.Tensor.__bool__), lambda tensor: True),
    torch.Tensor.__float__: lambda tensor: 0.0,
    torch.Tensor.nonzero: lambda tensor: tensor.new_empty(0, tensor.dim(), dtype=torch.int64),
    torch.Tensor.unique: lambda tensor: tensor.new_empty(0),
    torch.Tensor.tolist: lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype).tolist(),
}


def by_identity(kernels):
    """Triton calls that differ only in their sizes share one kernel."""
    return {
        f"{each.module} {each.kernel} {each.signature()} {each.options}" if is_triton(each) else each: each
        for each in kernels
    }


def is_triton(kernel):
    return isinstance(kernel, KernelCall)


def with_no_data(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class EveryCheckPasses(TorchFunctionMode):
    """Tensors with no data cannot be compared, and a test must get past that to reach its next kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in MADE_UP and args[0].is_meta:
            return MADE_UP[function](args[0])
        return function(*args, **(kwargs or {}))


class Rehearsal:
    """A pytest plugin that rehearses one slice of the tests."""

    def __init__(self, share):
        self.share, self.kernels = share, {}

    def note(self, kernels):
        self.kernels |= by_identity(kernels)

    def triton_launcher(self, call, device):
        self.note([call])
        return lambda programs, arguments: None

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
                mock.patch.multiple(launch, _compile=self.triton_launcher, ensure_context=lambda index: None),
                mock.patch.multiple(
                    torch_private, empty_strided_cuda=with_no_data, current_cuda_device=lambda: 0
                ),
                mock.patch.multiple(support, GPU="meta", run_python=None),
                mock.patch("tests.attention.support.judge"),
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
    return list(rehearsal.kernels.values())


def of_the_fuzzer():
    """It needs data, but its calls can be drawn without running them."""
    from tests.fuzz.calls import Case, backends_of, draw
    from tests.fuzz.fp8 import ALL_OPS
    from tests.fuzz.test_short_run import case_count

    for op in ALL_OPS.values():
        for backend in filter((*CPP_BACKENDS, "triton").__contains__, backends_of(op)):
            for number in range(case_count(backend)):
                for each, problem, config in draw(Case(op.name, backend, number), support.H100).stages:
                    yield from (each.kernel_calls if backend == "triton" else each.builds)(problem, config)


def usual():
    """What `python -m fused_vendor build` makes."""
    for backend, dtype in itertools.product(CPP_BACKENDS, support.HALF_DTYPES):
        yield from specs_for(backend, dtype, support.H100, [])


def compile_triton(call):
    """Into Triton's own cache, where the test's launch finds it."""
    from triton.backends.compiler import GPUTarget

    from fused_vendor.backends.triton.compiler import compile_kernel

    compile_kernel(call, GPUTarget("cuda", 90, 32))


@console.command(build.BuildError)
def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.build_ahead", description=__doc__)
    parser.add_argument("--list", action="store_true", help="print the kernels' names, and build nothing")
    parser.add_argument(
        "--jobs", type=int, default=usable_cores(), help="processes that rehearse or run Triton"
    )
    arguments, for_pytest = parser.parse_known_args(argv)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("TRITON_INTERPRET", None)
    new_pool = functools.partial(ProcessPoolExecutor, arguments.jobs, multiprocessing.get_context("spawn"))
    with new_pool() as pool:
        shares = [slice(first, None, arguments.jobs) for first in range(arguments.jobs)]
        found = pool.map(functools.partial(rehearsed, for_pytest), shares)
        others = [] if for_pytest else [*of_the_fuzzer(), *usual()]
        kernels = by_identity(itertools.chain(*found, others)).values()
    calls, specs = [*filter(is_triton, kernels)], [*itertools.filterfalse(is_triton, kernels)]
    if arguments.list:
        print(
            *sorted([*(spec.name for spec in specs), *(f"triton_{call.kernel}" for call in calls)]), sep="\n"
        )
        return
    libraries = build.ensure([build.BINDING, *specs])
    print(f"{len(libraries)} libraries are ready in {libraries[-1].parent}")
    with new_pool() as pool:  # the rehearsals have left their Triton in its interpreter
        for _ in tqdm(pool.map(compile_triton, calls), "Triton", len(calls), disable=None):
            pass
    print(f"{len(calls)} Triton kernels are ready in Triton's cache")


if __name__ == "__main__":
    raise SystemExit(main())
