"""Records the checkout as a release, for tests/test_release.py. Use the oldest supported torch.

python -m tests.release.record tests/stored/release-VERSION
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import fused_vendor as fv
from fused_vendor import extras
from tests.models.checkpoints import float8_parameter
from tests.release import layers, probes
from tests.release.record_interface import interface

SCHEMES = ("tensor", "row", "group", "block")


class Case(NamedTuple):
    name: str
    model: nn.Module
    input: torch.Tensor
    exclude: tuple[str, ...] = ()
    runs_plain: bool = True  # on a CPU


class SeveralOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, 16, 16) / 4)
        self.vectors = nn.Parameter(torch.randn(2, 16))
        self.filters = nn.Parameter(torch.randn(2, 2, 3, 3) / 4)

    def forward(self, x):
        (w1, w2, w3, w4), (scale, bias) = self.weights.unbind(), self.vectors.unbind()
        y = fv.linear(
            fv.layer_norm(x, scale, bias), w1, bias, activation="gelu", output_scale=scale, residual=x
        )
        y, total = fv.add_rms_norm(fv.attention(y, x, x, causal=True), y, scale)
        y = fv.mlp(fv.gated_linear(y, w2, w3), w3, w4, bias, activation="relu", residual=total)
        y = fv.masked_softmax(fv.bias_act(y, bias, activation="gelu_tanh"), x > -1, scale=0.5)
        return extras.max_pool2d(extras.conv2d(y[None], self.filters, padding=1), (1, 2))


class Fp8Ops(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"tensor": (16, 16), "row": (2, 16, 16), "block": (160, 16), "group": (16, 160)}
        for scheme, shape in shapes.items():
            weight = fv.quantize(torch.randn(shape) / shape[-1] ** 0.5, scheme)
            self.register_buffer(f"{scheme}_data", weight.data)
            self.register_buffer(f"{scheme}_scale", weight.scale)
        self.bias = nn.Parameter(torch.randn(16))

    def weight(self, scheme, index=...):
        data, scale = getattr(self, f"{scheme}_data"), getattr(self, f"{scheme}_scale")
        return fv.Quantized(data[index], scale[index], torch.float32)

    def forward(self, x):
        y = fv.linear(fv.quantize(x, "row"), self.weight("tensor"), self.bias, activation="gelu", residual=x)
        y = fv.gated_linear(y, self.weight("row", 0), self.weight("row", 1))
        y = fv.mlp(y, self.weight("block"), self.weight("group"), None, self.bias, residual=x)
        rows, gate_up = y.flatten(0, 1), self.weight("row")
        weights, ids = rows[:, :2].softmax(-1).topk(1)
        down = fv.Quantized(gate_up.data[..., :8], gate_up.scale)
        return fv.moe(rows, gate_up, down, ids, weights)


def _varied(model):
    """A norm's ones and a bias's zeros would hide a lost operand."""
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) / 8)
    return model.eval()


def _filled(layer):
    for name, parameter in layer.requires_grad_(False).named_parameters():
        values = torch.rand(parameter.shape) / 8 + 0.1 if "scale" in name else torch.randn(parameter.shape)
        parameter.data = values.to(parameter.dtype)
    return layer.eval()


def _own_models(rows):
    steps = [nn.Linear(16, 32), nn.GELU("tanh"), nn.Dropout(), nn.Linear(32, 16), nn.LayerNorm(16)]
    for name, model in {
        "sequential": nn.Sequential(*steps),
        "encoder": nn.TransformerEncoderLayer(16, 2, 32, activation=nn.GELU(), batch_first=True),
        "decoder": layers.Decoder(16),
    }.items():
        yield Case(name, _varied(model), rows)
    yield Case("excluded", _varied(layers.Decoder(16)), rows, exclude=("attention", "norm", "mlp.down"))
    yield Case("patches", _varied(layers.Patches(16)), torch.randn(2, 3, 8, 8))


def _libraries_models(rows):
    gated = _varied(layers.Gated(*[nn.Linear(16, 16) for _ in range(3)]))
    for layer in (gated.gate, gated.up, gated.down):
        layer.weight = float8_parameter(layer.weight, "PerTensor")
    yield Case("fp8-torchao", gated, rows)

    gated = layers.Gated(*[FP8Linear(16, 16, (128, 128)) for _ in range(3)])
    yield Case("fp8-transformers", _filled(gated), rows, runs_plain=False)
    yield Case("transposed", _varied(nn.Sequential(transformers.Conv1D(8, 16), nn.ReLU())), rows)

    config = transformers.MixtralConfig(hidden_size=16, intermediate_size=8, num_local_experts=3)
    config._experts_implementation = "eager"
    yield Case("experts", _filled(layers.Routed(MixtralExperts(config))), rows / 4)


@torch.no_grad()
def save_models(folder):
    rows, cases = torch.randn(2, 5, 16), {}
    for case in (*_own_models(rows), *_libraries_models(rows)):
        restored = case.model(case.input) if case.runs_plain else None
        fv.optimize(case.model, case.exclude, force=True)
        torch.save(case.model, folder / f"{case.name}.pt")
        output, fused = probes.run(case.model, [case.input])
        assert fused, case.name
        cases[case.name] = {"input": case.input, "output": output, "restored": restored, "ops": fused}
    return cases


def save_program(module, path):
    x = torch.randn(2, 5, 16)
    module.requires_grad_(False)
    program = torch.export.export(module, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, path)
    return [{"input": each, "output": module(each)} for each in (x, torch.randn(2, 9, 16))]


def save_weights(path):
    """Each has a whole group and a ragged one."""
    values = torch.randn(130, 130) * torch.linspace(0.1, 2, 130)
    weights = {
        scheme: fv.quantize((values if scheme == "block" else values[:4]).to(dtype), scheme)
        for scheme, dtype in zip(SCHEMES, (torch.float32, torch.float16, *[torch.bfloat16] * 2), strict=True)
    }
    torch.save(weights, path)
    x = torch.randn(3, 130)
    return {
        scheme: {"values": each.dequantize()[::16].clone(), "input": x, "output": fv.linear(x, each)}
        for scheme, each in weights.items()
    }


def one_entry_a_line(sections):
    def text(section):
        if isinstance(section, dict):
            return (
                "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items()) + "\n }"
            )
        return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in section) + "\n ]"

    return "{\n" + ",\n".join(f' "{name}": {text(section)}' for name, section in sections.items()) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    (folder / "models").mkdir(parents=True)
    torch.manual_seed(0)
    (folder / "interface.json").write_text(one_entry_a_line(interface()))
    cases = {
        "models": save_models(folder / "models"),
        "program": save_program(SeveralOps(), folder / "program.pt2"),
        "fp8-program": save_program(Fp8Ops(), folder / "fp8-program.pt2"),
        "weights": save_weights(folder / "weights.pt"),
    }
    torch.save(cases, folder / "cases.pt")


if __name__ == "__main__":
    main()
