"""The programs in examples/ run, and say what they fused. Nothing here asserts a speed."""

import re
import runpy
import sys

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import ROOT, pretrained

SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def _torchs_settings_kept():
    has_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    yield
    torch.set_default_dtype(torch.float32)
    torch.backends.cuda.enable_cudnn_sdp(has_cudnn)


def output_of(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_path(str(ROOT / "examples" / command[0]))
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+): [\d.]+ ms", output, re.MULTILINE) == ["before", "after"]
    return output


@pytest.mark.parametrize(
    ("command", "download", "fusion"),
    [
        pytest.param(
            "embedding_service.py --batches 2", MINILM, "dense: linear + gelu", marks=pytest.mark.download
        ),
        pytest.param("generation.py --tokens 2", SMOLLM, "gated_linear + silu", marks=pytest.mark.download),
        ("diffusion_transformer.py", None, "linear + scale + residual"),
    ],
)
def test_it_prints_its_time_before_and_after(command, download, fusion, monkeypatch, capsys):
    if download:
        pretrained(hf.AutoTokenizer, download)  # which skips the test offline
    assert fusion in output_of(command.split(), monkeypatch, capsys)


@pytest.mark.parametrize("flags", [[], pytest.param(["--fp8"], marks=pytest.mark.gpu)], ids=str)
def test_generation_from_a_folder(flags, tmp_path, monkeypatch, capsys):
    """The model is made here, since a machine with a GPU may have no network."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=384, **sizes)).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(384)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    hf.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names).save_pretrained(tmp_path)
    command = ["generation.py", "--model", str(tmp_path), "--prompt", "3 14 15 92", "--tokens", "2", *flags]
    assert "gated_linear + silu" in output_of(command, monkeypatch, capsys)
