import json

import pytest

from benchmarks import vllm_engine


def test_overlapping_kernels_count_once():
    assert vllm_engine.busy_time([(0, 10, "a"), (2, 5, "b"), (8, 12, "c"), (20, 21, "d")]) == 13


def test_the_table_gives_stock_over_ours():
    sides = {
        side: {"figures": {"prefill ms": time}} for side, time in (("stock", 3.0), ("fused_vendor", 4.0))
    }
    assert vllm_engine.table(sides).splitlines()[-1].split("|")[-2].strip() == "0.750"


@pytest.mark.vllm
@pytest.mark.parametrize("name", vllm_engine.MODELS)
def test_vllm_accepts_each_model(engines, tmp_path, name):
    described, options = vllm_engine.MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(described))
    model = engines.configure(tmp_path, load_format="dummy", **options).model_config
    assert (model.get_head_size(), model.is_moe) == (128, "a3b" in name)
