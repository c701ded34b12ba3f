"""Writes samples.pt: one small Llama layer, as each library's own packer stores it.

Beside each weight's tensors is a hash of what that library's own code dequantises them to. The tests do not
need the libraries. To run this, `pip install --no-deps --target FOLDER` them and put that on PYTHONPATH:
auto-gptq 0.7.1, autoawq 0.2.9, gptqmodel 7.7.0 (with logbar, pypcre, device-smi, tokenicer and defuser), and
compressed-tensors 0.21.0.
"""

import hashlib
import importlib
import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

PATH = Path(__file__).with_name("samples.pt")
SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}


def digest(weight):
    """Of [N, K] values in float16, to which all the libraries round. Adding 0 makes -0 the same as 0."""
    return hashlib.sha256((weight.half() + 0).contiguous().numpy().tobytes()).hexdigest()


def module_of(name):
    """Without the package's own `__init__`, which imports models that today's transformers lacks."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def made_up(n, k, group, zeros, desc_act=False):
    """A layer whose weight needs no rounding, with its [N, K / g] scales and zero points, and its `g_idx`."""
    groups = torch.arange(k) // (k if group == -1 else group)
    if desc_act:  # layers of one width get the same, as those with one input do
        groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(k))]
    scales = ((1 + torch.rand(n, int(groups.max()) + 1)) / 64).half()
    zeros = torch.randint(*zeros, scales.shape).float()
    layer = nn.Linear(k, n, bias=False)
    layer.weight.data = ((torch.randint(16, (n, k)) - zeros[:, groups]) * scales[:, groups]).half()
    return layer, scales, zeros, groups.int()


def by_auto_gptq(n, k, group, zeros, desc_act):
    packer = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, group, k, n, True)
    packer.pack(*made_up(n, k, group, zeros, desc_act))
    return packer.state_dict(), packer(torch.eye(k).half()).T


def by_gptqmodel(n, k, group, version):
    conversions = importlib.import_module("gptqmodel.utils.model")
    packer = importlib.import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits=4, group_size=group, sym=False, desc_act=True, in_features=k, out_features=n, bias=False
    )
    packer.pack_original(*made_up(n, k, group, (0, 16), True))
    if version == "gptq":
        conversions.convert_gptq_v2_to_v1_format_module(
            packer, SimpleNamespace(bits=4, pack_dtype=torch.int32)
        )
    stored = {name: each.clone() for name, each in packer.state_dict().items()}
    if version == "gptq":
        conversions.convert_gptq_v1_to_v2_format_module(packer, 4, torch.int32)
    return stored, packer.dequantize_weight().T


def by_autoawq(n, k, group):
    layer, scales, zeros, _ = made_up(n, k, group, (0, 16))
    gemm = module_of("awq.modules.linear.gemm")
    packer = gemm.WQLinear_GEMM.from_linear(
        layer, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    return packer.state_dict(), gemm.dequantize_gemm(packer.qweight, packer.qzeros, packer.scales, 4, group).T


def compressed_tensors(group, symmetric):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packer
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    how = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=symmetric, **how)
    )
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )

    def packed(n, k):
        layer, scales, zeros, _ = made_up(n, k, group, (8, 9) if symmetric else (0, 16))
        given = {"weight": layer.weight.data, "weight_scale": scales, "weight_zero_point": (zeros - 8).char()}
        stored = Packer.compress(given, scheme)
        return stored, Packer.decompress(stored, scheme)["weight"]

    return config.model_dump(mode="json"), packed


def gptq(group, **others):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, **others}


def main():
    torch.manual_seed(0)
    by_new = {"desc_act": True, "sym": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    kinds = {
        "auto-gptq": (gptq(-1, sym=True), partial(by_auto_gptq, group=-1, zeros=(8, 9), desc_act=False)),
        # Its packer cannot store a zero point of 0.
        "auto-gptq-desc-act": (
            gptq(32, sym=False, desc_act=True),
            partial(by_auto_gptq, group=32, zeros=(1, 16), desc_act=True),
        ),
        **{
            f"gptqmodel-{version}": (
                gptq(32, checkpoint_format=version, **by_new),
                partial(by_gptqmodel, group=32, version=version),
            )
            for version in ("gptq", "gptq_v2")
        },
        "awq": (
            {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True},
            partial(by_autoawq, group=64),
        ),
        "compressed-tensors": compressed_tensors(-1, True),
        "compressed-tensors-zeros": compressed_tensors(32, False),
    }
    samples = {}
    for kind, (settings, packed) in kinds.items():
        samples[kind] = {"settings": settings, "tensors": {}, "digests": {}}
        for layer, shape in SHAPES.items():
            stored, values = packed(*shape)
            samples[kind]["tensors"] |= {
                f"{layer}.{name}": each.contiguous() for name, each in stored.items()
            }
            samples[kind]["digests"][layer] = digest(values.detach())
    torch.save(samples, PATH)


if __name__ == "__main__":
    main()
