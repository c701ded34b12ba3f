"""The recipes of the docs, on small models. Their rewritten graphs run as they are."""

import pytest
import torch
import transformers as hf

from fused_vendor.compile import backend
from tests.compile import zoo
from tests.compile.support import FORCED, reported, rewritten
from tests.models.test_pipelines import flux_pipeline
from tests.programs.counting import fused_calls
from tests.support import run_python

SETTINGS = {"backend": backend, "options": FORCED}
TEXTS = ["a b c", "c a b b a", "b"]

pytestmark = pytest.mark.usefixtures("without_inductor")


def tokenizer():
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "a", "b", "c"]
    return hf.BertTokenizer(vocab={word: at for at, word in enumerate(words)})


def test_generate_runs_its_prefill_and_its_decode_step_rewritten():
    model = zoo.transformer("llama", "AutoModelForCausalLM", **zoo.SIZES | zoo.GROUPED).eval()
    padding = {"padding": True, "padding_side": "left", "pad_to_multiple_of": 8}
    inputs = tokenizer()(TEXTS, **padding, return_token_type_ids=False, return_tensors="pt")
    inputs |= {
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected, config = model.generate(**inputs), hf.CompileConfig(**SETTINGS, mode=None, fullgraph=True)
    config._compile_all_devices = True  # transformers otherwise compiles only on a GPU
    with fused_calls() as calls:
        result = model.generate(
            **inputs, cache_implementation="static", compile_config=config, prefill_chunk_size=16
        )
    torch.testing.assert_close(result.logits, expected.logits)
    ops = [each.op for each in calls]
    assert [*map(ops.count, ("_qkv_linear_into_cache", "attention", "gated_linear"))] == [3, 3, 3]


def test_a_sentence_transformer_encodes_any_length_with_one_graph(tmp_path):
    from sentence_transformers import SentenceTransformer

    for part in (zoo.transformer("bert", **zoo.SIZES), tokenizer()):
        part.save_pretrained(tmp_path)
    model, batches = SentenceTransformer(str(tmp_path), device="cpu"), [TEXTS, [*TEXTS, "a b " * 6, "c"]]
    expected = [model.encode(each) for each in batches]
    model.compile(**SETTINGS, dynamic=True)
    with reported() as outcomes:
        torch.testing.assert_close([model.encode(each) for each in batches], expected)
    assert [rewritten(outcomes)[each] for each in ("qkv", "attention", "linear + gelu")] == [1, 1, 1]


def test_a_diffusers_pipeline_compiles_each_kind_of_block_once():
    pipeline, latents = flux_pipeline(layers=2)
    expected = latents()
    pipeline.transformer.compile_repeated_blocks(**SETTINGS, fullgraph=True)
    with reported() as outcomes:
        torch.testing.assert_close(latents(), expected)
    assert rewritten(outcomes)["attention"] == 2


def test_one_import_registers_every_op_that_an_exported_model_can_name():
    program = """
import importlib, pkgutil
import fused_vendor
import fused_vendor.ops.qkv_pages  # only vLLM's graphs name these, and the plugin imports them
from fused_vendor.runtime.torch_ops import DEFINED

at_first = {*DEFINED}
for each in pkgutil.walk_packages(fused_vendor.ops.__path__, "fused_vendor.ops."):
    importlib.import_module(each.name)
print("_qkv_linear" in at_first, sorted({*DEFINED} - at_first))
"""
    assert run_python("-c", program).stdout.strip() == "True []"
