"""Decides which of a model's modules are changed, and changes them."""

from collections.abc import Collection, Hashable, Iterator

from torch import nn

from fused_vendor import integrations
from fused_vendor.models import patching, survey
from fused_vendor.models.blocks import BlockFusion
from fused_vendor.models.encoder_layer import EncoderLayerFusion
from fused_vendor.models.experts import ExpertsFusion, must_win_a_race
from fused_vendor.models.findings import Findings
from fused_vendor.models.layers import LinearFusion

Named = tuple[str, nn.Module]


def _why_not_on_moe(layer: nn.Module) -> str | None:
    weighs_inputs = integrations.weighs_inputs(type(layer))
    return (integrations.why_not_llama4 if weighs_inputs else integrations.why_not_experts)(layer)


def _fuse_layers(modules: list[Named], force: bool, found: Findings) -> None:
    """Those that are checked and not traced. A block's trace then finds an op in their place."""
    linear, experts = LinearFusion(force, ()), ExpertsFusion(force)
    for name, module in modules:
        if integrations.holds_experts(module):
            # Llama 4's experts do not see the routing, so the layer around them is the one to change.
            around = dict(modules).get(name.rpartition(".")[0])
            is_plain = "down_proj" in module._parameters
            layer = around if around and is_plain and integrations.weighs_inputs(type(around)) else module
            if reason := survey.why_out_of_reach(layer) or _why_not_on_moe(layer):
                found.skipped[name] = reason
            else:
                patching.patch(layer, experts)
                if not force and must_win_a_race(module._parameters.get("down_proj")):
                    continue  # its block's trace will tell
                how = (
                    "weighted inputs"
                    if layer is not module
                    else integrations.options_of_experts(module)["activation"]
                )
                found.fused[name] = [f"moe with {how}"]
                found.with_epilogue.add(name)
        elif integrations.takes_quantized_linear(module) and not survey.why_out_of_reach(module):
            patching.patch(module, linear)
            found.fused[name] = ["linear"]


def _blocks(model: nn.Module, modules: list[Named], left: Collection[str]) -> Iterator[Named]:
    """Some lie inside others: an encoder layer needs our `forward`, and the model's may go unused."""
    yield from [each for each in modules if type(each[1]) is nn.TransformerEncoderLayer]
    is_whole = survey.is_block(model)
    yield from [("", model)] * is_whole
    yield from [each for each in survey.blocks_in(model, left) if each[1]._modules or not is_whole]


def _to_be_traced(block: nn.Module) -> Iterator[nn.Module]:
    """Its parts take over at once if it has hooks, since offloaded weights make it seem to gain nothing."""
    if not isinstance(fusion := patching.fusion_of(block), BlockFusion):
        return
    if intercepted := survey.first_intercepted(block):
        fusion.findings.failure = "{} is in the way: {}".format(*intercepted)
        fusion.findings.is_forecast = True
        fusion.fuse_parts(block)
        for _, part in survey.blocks_in(block, fusion.excluded):
            yield from _to_be_traced(part)
    else:
        yield block


def install(
    model: nn.Module, excluded: set[nn.Module], force: bool
) -> tuple[Findings, dict[BlockFusion, nn.Module]]:
    """It also gives one block of each kind that will be traced."""
    found, modules, samples = Findings(is_traced=True), [], dict[BlockFusion, nn.Module]()
    for name, module in model.named_modules(remove_duplicate=False):
        if not survey.is_within(name, found.skipped):
            if reason := survey.EXCLUDED if module in excluded else integrations.why_opaque(module):
                found.skipped[name] = reason
            else:
                modules.append((name, module))
    if "" in found.skipped:
        return found, samples
    left = [name for name, reason in found.skipped.items() if reason == survey.EXCLUDED]
    _fuse_layers(modules, force, found)
    kinds, blocks = dict[Hashable, BlockFusion](), dict[str, nn.Module]()
    for name, block in [*_blocks(model, modules, found.skipped)]:
        if not patching.fusion_of(block):
            cls = EncoderLayerFusion if type(block) is nn.TransformerEncoderLayer else BlockFusion
            key = survey.below(name, left), survey.kind_of(block)
            patching.patch(block, fusion := kinds.setdefault(key, cls(force, key[0])))
            blocks[name], found.inner[name] = block, fusion.findings
    for name, module in modules:
        is_inside = survey.is_within(name, blocks.keys() - {name})
        if name in blocks and not is_inside:
            samples |= {patching.fusion_of(each): each for each in _to_be_traced(module)}
        if reason := (survey.why_intercepted if is_inside else survey.why_out_of_reach)(module):
            found.skipped.setdefault(name, reason)
    return found, samples
