"""The programs in examples/ run, and say what they fused. Nothing here asserts a speed."""

import re
import runpy
import sys

import pytest
import torch
import transformers as hf

from tests.support import ROOT, pretrained

SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def _torchs_settings_kept():
    has_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.set_default_dtype(torch.float32)
    torch.backends.cuda.enable_cudnn_sdp(has_cudnn)


@pytest.mark.parametrize(
    ("command", "download", "fusion"),
    [
        pytest.param(
            "embedding_service.py --batches 2", MINILM, "dense with gelu", marks=pytest.mark.download
        ),
        pytest.param("generation.py --tokens 2", SMOLLM, "silu and gating", marks=pytest.mark.download),
        pytest.param(
            "generation.py --tokens 2 --fp8",
            SMOLLM,
            "silu and gating",
            marks=[pytest.mark.download, pytest.mark.gpu],
        ),
        ("diffusion_transformer.py", None, "output_scale and residual"),
    ],
)
def test_it_prints_its_time_before_and_after(command, download, fusion, monkeypatch, capsys):
    if download:
        pretrained(hf.AutoTokenizer, download)  # which skips the test offline
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]))
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+): [\d.]+ ms", output, re.MULTILINE) == ["before", "after"]
    assert fusion in output
