"""A small Llama in each library's FP8 layout. Each maker also gives the same values as a float32 model."""

import copy
import json
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import fused_vendor as fv
from tests.models import zoo

# The last block of the MLP is ragged.
SIZES = zoo.SIZES | {"hidden_size": 256, "intermediate_size": 400, "num_hidden_layers": 1}


def llama():
    config = hf.LlamaConfig(**SIZES, **zoo.TOKENS, num_key_value_heads=1, attention_bias=True, mlp_bias=True)
    model = hf.LlamaForCausalLM(config).eval().requires_grad_(False)
    for layer in projections(model).values():
        # Rows and columns of unlike sizes give unlike scales, so that a misplaced one shows.
        rows, cols = [torch.linspace(0.3, 1.5, size) for size in layer.weight.shape]
        layer.weight.normal_(std=0.05).mul_(rows[:, None] * cols)
        layer.bias.normal_(std=0.1)
    return model.bfloat16()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def float8_parameter(weight, granularity="PerRow", **of_x):
    """As torchao's `quantize_` makes it, which needs a GPU."""
    import torchao.quantization as ao
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    options = {"granularity": getattr(ao, granularity)(), "mm_config": Float8MMConfig(use_fast_accum=True)}
    of_x = QuantizeTensorToFloat8Kwargs(**options, **of_x)
    return nn.Parameter(ao.Float8Tensor.from_hp(weight.detach(), **options, act_quant_kwargs=of_x), False)


def by_torchao(granularity, folder, device):
    model = llama().to(device)
    exact = copy.deepcopy(model).float()
    for name, layer in projections(model).items():
        layer.weight = float8_parameter(layer.weight, granularity)
        exact.get_submodule(name).weight.copy_(layer.weight.dequantize(torch.float32))
    return model, exact


def _saved_and_loaded(scheme, scale_name, layout, folder, device, **options):
    model = llama()
    exact, tensors = copy.deepcopy(model).float(), model.state_dict()
    for name, layer in projections(exact).items():
        weight = fv.quantize(layer.weight, scheme)
        scale = weight.scale.bfloat16() if scheme == "row" else weight.scale
        layer.weight.copy_(fv.Quantized(weight.data, scale).dequantize(torch.float32))
        tensors |= {f"{name}.weight": weight.data, f"{name}.{scale_name}": scale}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": layout}))
    loaded = hf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)
    return loaded.to(device), exact.to(device)


def by_transformers(scheme, folder, device):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    block = [128, 128] if scheme == "block" else None
    layout = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    # With no GPU, this check would have the weights expanded.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return _saved_and_loaded(scheme, "weight_scale_inv", layout, folder, device)


def by_compressed_tensors(scheme, folder, device):
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

    def keep_fp8(quantizer, *args, **kwargs):
        """As on a GPU."""
        quantizer.use_fp8_kernel = quantizer.quantization_config.use_optimized_inference

    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel" if scheme == "row" else scheme},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    layout = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    config = hf.CompressedTensorsConfig(use_optimized_inference=True)
    with mock.patch.object(CompressedTensorsHfQuantizer, "validate_environment", keep_fp8):
        return _saved_and_loaded(scheme, "weight_scale", layout, folder, device, quantization_config=config)
