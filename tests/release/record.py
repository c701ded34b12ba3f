"""Records the checkout as a release, for tests/test_release.py. Use the oldest supported torch.

python -m tests.release.record tests/stored/release-VERSION
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from torch import nn

import fused_vendor as fv
from fused_vendor import extras
from tests.release import probes
from tests.release.record_interface import interface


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


def _optimized(model):
    with torch.no_grad():
        for parameter in model.parameters():  # a norm's ones and a bias's zeros would hide a lost operand
            parameter.add_(torch.randn_like(parameter) / 8)
    fv.optimize(model.eval())
    return model


def models():
    """By name, the library that it needs, the optimized model and its input."""
    rows, ids, image = torch.randn(2, 5, 16), torch.randint(32, (2, 5)), torch.randn(2, 3, 8, 8)
    layers = [nn.Linear(16, 32), nn.GELU("tanh"), nn.Dropout(), nn.Linear(32, 16), nn.LayerNorm(16)]
    plain = {
        "linear": nn.Linear(16, 8),
        "norms": nn.Sequential(nn.LayerNorm(16), nn.RMSNorm(16)),
        "sequential": nn.Sequential(*layers),
        "post-norm-encoder": nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        "pre-norm-encoder": nn.TransformerEncoderLayer(16, 2, 32, activation=nn.GELU(), norm_first=True),
    }
    for name, model in plain.items():
        yield name, None, _optimized(model), rows

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": 32, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 1, **small}
    configs = {
        "llama": (transformers.LlamaConfig(intermediate_size=32, **text), ids),
        "gpt2": (transformers.GPT2Config(n_inner=32, **text), ids),
        "dinov2": (transformers.Dinov2Config(image_size=8, patch_size=4, mlp_ratio=2, **small), image),
    }
    for name, (config, x) in configs.items():
        model = _optimized(transformers.AutoModel.from_config(config))
        yield name, transformers.__version__, model, x
    yield "patches", None, model.embeddings.patch_embeddings.projection, image


def save_models(folder):
    cases = {}
    for name, version, model, x in models():
        torch.save(model, folder / f"{name}.pt")
        output, fused = probes.run(model, [x])
        assert fused, name
        cases[name] = {"transformers": version, "input": x, "output": output.clone()}
    return cases


def save_program(path):
    module, x = SeveralOps().requires_grad_(False), torch.randn(2, 5, 16)
    program = torch.export.export(module, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds local paths
    torch.export.save(program, path)
    return [{"input": each, "output": module(each)} for each in (x, torch.randn(2, 9, 16))]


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
    cases = {"models": save_models(folder / "models"), "program": save_program(folder / "program.pt2")}
    torch.save(cases, folder / "cases.pt")


if __name__ == "__main__":
    main()
