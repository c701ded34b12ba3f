"""Rounds a model to 4 bits, and saves it with vLLM's and compressed-tensors' own packers."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from tests.vllm.checkpoints import PROJECTIONS, stored


@dataclass(frozen=True)
class Packing:
    method: str
    group: int = 64  # or -1 for a whole row
    has_zeros: bool = False
    desc_act: bool = False
    bits: int = 4

    def settings(self):
        common = {"quant_method": self.method, "bits": self.bits, "group_size": self.group}
        if self.method.startswith("gptq"):
            own = {"checkpoint_format": self.method, "sym": not self.has_zeros, "desc_act": self.desc_act}
            return common | own | {"quant_method": "gptq"}
        if self.method == "awq":
            return common | {"zero_point": True, "version": "gemm"}
        how = {"strategy": "channel"} if self.group == -1 else {"strategy": "group", "group_size": self.group}
        weights = {"num_bits": self.bits, "type": "int", "symmetric": not self.has_zeros} | how
        weights |= {"actorder": "group"} if self.desc_act else {}
        return {
            "quant_method": self.method,
            "format": "pack-quantized",
            "ignore": ["lm_head", "re:.*mlp.gate$"],
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        }

    def rounded(self, weight):
        """The codes, scales, zero points and each column's group. Layers of one width get the same groups."""
        (n, k), most = weight.shape, 2**self.bits - 1
        groups = torch.arange(k) // (k if self.group == -1 else self.group)
        if self.desc_act:
            groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
        grouped = weight[:, groups.argsort()].view(n, int(groups.max()) + 1, -1)
        low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
        scales = (high - low if self.has_zeros else 2 * torch.maximum(high, -low)) / most
        scales = scales.clamp(min=1e-6).bfloat16()
        zeros = (
            (-low / scales).round().clamp(0, most) if self.has_zeros else torch.full_like(low, most // 2 + 1)
        )
        codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, most)
        return codes.int(), scales, zeros.int(), groups.int()

    def tensors(self, codes, scales, zeros, groups):
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
        from vllm.model_executor.layers.quantization.utils import quant_utils

        def packed(packer, values):
            return packer(values.T, self.bits, *values.T.shape)

        if self.method.startswith("gptq"):
            zeros = packed(quant_utils.pack_cols, (zeros - int(self.method == "gptq")) % 2**self.bits)
            return {
                "qweight": packed(quant_utils.gptq_pack, codes),
                "qzeros": zeros,
                "scales": scales.T,
                "g_idx": groups,
            }
        if self.method == "awq":
            codes, zeros = [packed(quant_utils.awq_pack, each) for each in (codes, zeros)]
            return {"qweight": codes, "qzeros": zeros, "scales": scales.T}
        codes, zeros = [(each - 2 ** (self.bits - 1)).char() for each in (codes, zeros)]
        found = {
            "packed": pack_to_int32(codes, self.bits),
            "scale": scales,
            "shape": torch.tensor(codes.shape),
        }
        found |= {"zero_point": pack_to_int32(zeros, self.bits, packed_dim=0)} if self.has_zeros else {}
        found |= {"g_idx": groups} if self.desc_act else {}
        return {f"weight_{name}": each for name, each in found.items()}


def _write(folder, model, tensors, settings):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    described = json.loads(model.config.to_json_string()) | {"dtype": "bfloat16"}
    (folder / "config.json").write_text(
        json.dumps(described | {"quantization_config": settings} if settings else described)
    )


def save_in_16_bits(folder, model):
    _write(folder, model, {name: each.detach().bfloat16() for name, each in stored(model)}, None)


@torch.no_grad()
def save_packed(folder, model, packing):
    """The float32 `model` is left with exactly the values that were saved."""
    tensors = {}
    for name, weight in stored(model):
        if name.endswith(PROJECTIONS):
            codes, scales, zeros, groups = parts = packing.rounded(weight)
            weight.copy_((codes - zeros[:, groups]) * scales[:, groups].float())
            tensors |= {
                name.removesuffix("weight") + key: each for key, each in packing.tensors(*parts).items()
            }
        else:
            tensors[name] = weight.bfloat16()
    routers = [name.removesuffix(".weight") for name in tensors if name.endswith("mlp.gate.weight")]
    left = {"modules_to_not_convert": routers} if packing.method == "awq" else {}
    _write(folder, model, tensors, packing.settings() | left)
    return model


@torch.no_grad()
def save_mxfp4(folder, model):
    """gpt-oss's experts get random codes, whose values transformers works out."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {}
    for name, weight in stored(model):
        if name.endswith("_proj"):
            experts, k, n = weight.shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(3, blocks.shape[:-1], dtype=torch.uint8) + (122 if "gate" in name else 117)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = weight.bfloat16()
    _write(folder, model, tensors, {"quant_method": "mxfp4"})
    return model
