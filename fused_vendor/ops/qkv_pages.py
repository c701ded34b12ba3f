"""The q, k and v projections with the write into a paged cache. Only the vLLM plugin calls these ops."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats import Format
from fused_vendor.core.op import MakeTensor, Options, Sample, Tensors
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.ops.after_norm import after_norm
from fused_vendor.ops.qkv import QkvLinear


class QkvLinearIntoPages(QkvLinear):
    """It writes k and v into caches of [page, head, slot, head size], and returns q.

    `position` is [..., 1], with x's leading dimensions. It gives each token's slot, counted through all the
    pages. A token with a negative one is not written, and one beyond the caches is a device-side error.
    """

    name = "_qkv_linear_into_pages"
    overwrites = ("k_cache", "v_cache")
    outputs = 1

    def __init__(self, format: Format | None = None) -> None:
        super().__init__(format)
        self.row_tensors = (*self.row_tensors, self.tensor_names.index("position"))
        self.implementations = [each for each in self.implementations if each.backend == "native"]

    def check(self, *arguments: Any) -> None:
        super().check(*arguments)
        given, (head_size, _, _, dtype) = self.named(arguments), arguments[-4:]
        for name, weight in (("k_cache", given.k_weight), ("v_cache", given.v_weight)):
            checks.check_tensor(name, cache := getattr(given, name), (dtype or given.x.dtype,))
            checks.check_device(name, cache, given.x)
            checks.check_dims(name, cache, "pages, H, page size, D")
            pages, _, page_size, _ = given.k_cache.shape
            checks.check_shape(
                name, cache, (pages, weight.shape[0] / max(1, head_size), page_size, head_size)
            )
        if not given.k_cache.numel():
            raise ValueError(f"k_cache must have room for a token, got shape {list(given.k_cache.shape)}")
        checks.check_tensor("position", given.position, (torch.int64,))
        checks.check_device("position", given.position, given.x)
        checks.check_shape("position", given.position, (*given.x.shape[:-1], 1))

    def reference(self, *arguments: Any) -> Tensor:
        """So that no shape depends on the slots, a token without one repeats another's write."""
        given, (q, *others) = self.named(arguments), super().reference(*arguments)
        if not len(slots := given.position.flatten()):
            return q
        tokens = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
        slots, (_, heads, page_size, head_size) = slots[tokens], given.k_cache.shape
        has_slot, slots = (slots >= 0).view(-1, 1, 1), slots.clamp(min=0)
        for cache, rows in zip((given.k_cache, given.v_cache), others, strict=True):
            rows = rows.reshape(-1, heads, head_size)[tokens].where(has_slot, cache[0, :, 0])
            cache[slots // page_size, :, slots % page_size] = rows
        return q

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> QkvProblem:
        return replace(super().describe(device, tensors, options), is_paged=True)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        """In one a page holds its heads one after another, and in the other its tokens."""
        for sample, order in zip([*super().samples(make)][1:], ((0, 1, 2, 3), (0, 2, 1, 3)), strict=True):
            given, options = self.named(sample.args), sample.args[-4:]
            shape = 19, given.k_weight.shape[0] // options[0], 12, 2 * options[0]
            k_cache, v_cache = make(*[shape[dim] for dim in order]).permute(order).chunk(2, -1)
            slots = torch.arange(210).view(3, 70, 1) * 7 % 227
            slots = slots.where(slots % 5 != 1, -1).to(k_cache.device)
            given = given._replace(k_cache=k_cache, v_cache=v_cache, position=slots)
            yield Sample(sample.name, (*self.tensors(given), *options))


QKV_LINEAR_INTO_PAGES = QkvLinearIntoPages()
for _form in QKV_LINEAR_INTO_PAGES.forms():
    after_norm(_form)
