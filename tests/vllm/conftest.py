"""Importing vLLM changes torch's settings for the whole process, so these tests run only by themselves."""

import importlib.util
import logging
from pathlib import Path

import pytest

from fused_vendor.core.device import missing_gpu

HERE = Path(__file__).parent


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    own = [item for item in items if item.get_closest_marker("vllm")]
    if importlib.util.find_spec("vllm") and all(HERE in item.path.parents for item in items):
        return
    for item in own:
        item.add_marker(pytest.mark.skip(reason="needs vLLM, and a run of tests/vllm alone"))
    # Under --require-gpu, a GPU test that is skipped would fail.
    left_out = [item for item in own if item.get_closest_marker("gpu")]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """The module that runs vLLM's layers on the CPU."""
    if not missing_gpu():
        pytest.skip("it stands in for the driver: hide the GPU with CUDA_VISIBLE_DEVICES=")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
        yield importlib.import_module("tests.vllm.engine")


@pytest.fixture
def save(tmp_path):
    """Saves a tiny checkpoint in `tmp_path`, and gives its float32 model."""
    checkpoints = importlib.import_module("tests.vllm.checkpoints")
    return lambda *args, folder=tmp_path, **kwargs: checkpoints.save(folder, *args, **kwargs)


@pytest.fixture
def log():
    """Gives what the plugin has logged. A handler would be lost when vLLM first sets its logging up."""
    logger, records = logging.getLogger("vllm.fused_vendor"), []
    logger.addFilter(keep := records.append)
    logger.setLevel(logging.INFO)
    yield lambda: "\n".join(each.getMessage() for each in records)
    logger.removeFilter(keep)
