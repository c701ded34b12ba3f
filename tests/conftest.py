import functools
import gc
import importlib.util
import logging
import os
from pathlib import Path

import pytest
import torch

from fused_vendor.backends.opencl import driver
from fused_vendor.core.device import missing_gpu
from fused_vendor.models import blocks, experts, graphs
from fused_vendor.runtime import plan_cache
from tests.gpu_runs import RunRecorder
from tests.result_log import ResultLog

# Triton reads this when a kernel is defined.
if missing_gpu():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("tests.quick_interpreter").install()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail instead of skipping the GPU tests")
    parser.addoption("--cases-per-test", type=int, help="run only this many cases of each parametrized test")
    parser.addoption("--record-runs", type=Path, help="write a new fused_vendor/tools/gpu_runs.json here")
    parser.addoption("--log-results", type=Path, help="write each test's seconds and outcome here as it ends")


def pytest_configure(config):
    if config.getoption("--require-gpu") and missing_gpu():
        raise pytest.UsageError(f"--require-gpu was given, but {missing_gpu()[1]}")
    for option, plugin in (("--record-runs", RunRecorder), ("--log-results", ResultLog)):
        if (path := config.getoption(option)) and not hasattr(config, "workerinput"):
            config.pluginmanager.register(plugin(path))
    if count := config.getoption("--cases-per-test"):
        config.pluginmanager.register(FewCases(count))
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for numpy and torch in the workers and in the tests' own processes
    torch.backends.cudnn.allow_tf32 = False  # or eager's own error would excuse a large one
    # pytest listens to each logger that does not propagate, and for a listener torch prints every graph.
    logging.getLogger("torch.__trace").propagate = True
    gc.set_threshold(50_000, 20, 100)  # at the default, collecting takes a twelfth of the time of tracing


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and test items last to the end, so the garbage collector need not keep walking them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))  # one at a time
        if item.get_closest_marker("opencl"):
            item.add_marker(pytest.mark.xdist_group("opencl"))  # one process compiles each kernel once
        if item.get_closest_marker("gpu") and missing_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


class FewCases:
    """A plugin that keeps a few cases of each parametrized test, evenly spread over those selected."""

    def __init__(self, count):
        self.count = count

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        cases, kept = {}, set()
        for item in items:
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
        for each in cases.values():
            kept.update(each[len(each) * step // self.count] for step in range(self.count))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("opencl") and (obstacle := driver.obstacle()):
        pytest.skip(obstacle.message)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("REQUIRE_OPENCL") and item.get_closest_marker("opencl"):
        report.outcome = "failed"
    if report.skipped and item.config.getoption("--require-gpu") and item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def _seeded_and_untuned(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("FUSED_VENDOR_TUNING_FILE", os.devnull)


@pytest.fixture(autouse=True)
def _memory_returned(request):
    """Test processes share one GPU."""
    yield
    if request.node.get_closest_marker("gpu") and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def as_on_a_hopper(monkeypatch):
    """`optimize` makes the rewrites that it would make there in 16 bits, and no others."""
    monkeypatch.setattr(graphs, "rule_for", functools.partial(graphs.rule_for, anywhere=True))
    for module in (blocks, experts):
        monkeypatch.setattr(module, "is_in_place_to_gain", lambda weight: True)


@pytest.fixture
def cold_plans():
    plan_cache.forget_plans()
    yield
    plan_cache.forget_plans()
