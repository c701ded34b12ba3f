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


def test_generate_runs_rewritten_and_a_longer_answer_compiles_nothing():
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
    inputs |= {"cache_implementation": "static", "max_cache_len": 32, "prefill_chunk_size": 16}
    with fused_calls() as calls:
        result = model.generate(**inputs, compile_config=config)
    torch.testing.assert_close(result.logits, expected.logits)
    ops = [each.op for each in calls]
    assert [*map(ops.count, ("_qkv_linear_into_cache", "attention", "gated_linear"))] == [3, 3, 3]
    with reported() as outcomes, fused_calls():
        model.generate(**inputs | {"max_new_tokens": 6}, compile_config=config)
    assert not outcomes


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


def sd3_pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler, StableDiffusion3Pipeline

    parts = [part + ending for part in ("text_encoder", "tokenizer") for ending in ("", "_2", "_3")]
    absent = dict.fromkeys(["vae", *parts])
    pipeline = StableDiffusion3Pipeline(zoo.build("sd3")[0], FlowMatchEulerDiscreteScheduler(), **absent)
    return pipeline, {"pooled_prompt_embeds": torch.randn(1, 16)}


def unet_pipeline():
    from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    unet = UNet2DConditionModel(
        sample_size=8, block_out_channels=(32,), layers_per_block=1, cross_attention_dim=16,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), attention_head_dim=4,
    ).eval()  # fmt: skip
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    return StableDiffusionPipeline(
        unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent
    ), {}


@pytest.mark.parametrize("make", [sd3_pipeline, unet_pipeline])
def test_a_diffusers_pipeline_runs_its_denoiser_rewritten(make):
    pipeline, inputs = make()
    inputs |= {"prompt_embeds": torch.randn(1, 5, 16), "guidance_scale": 1, "num_inference_steps": 2}

    def latents():
        return pipeline(**inputs, output_type="latent", generator=torch.Generator().manual_seed(0)).images

    expected = latents()
    denoiser = pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer
    denoiser.compile(**SETTINGS)
    with reported() as outcomes:
        torch.testing.assert_close(latents(), expected, rtol=1e-4, atol=1e-4)
    assert rewritten(outcomes)["attention"] == 2


def test_flux_compiles_each_kind_of_block_once():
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
