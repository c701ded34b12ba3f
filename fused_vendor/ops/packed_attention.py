"""Attention on sequences that are packed end to end, whose keys are packed too or lie in a paged cache."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_vendor.backends.native.attention_layouts import NativePackedAttention
from fused_vendor.backends.triton.packed_attention import TritonPackedAttention
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import HasFamilies, Member, Signatures, by_sequences
from fused_vendor.core.layouts import Output, Strided
from fused_vendor.core.op import MakeTensor, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.attention import PackedAttentionProblem
from fused_vendor.core.torch_private import disable_autocast
from fused_vendor.core.traits import (
    Backward,
    CopiesOperands,
    DeclaresResults,
    FusedInTorch,
    OpWithBackwardKernel,
)
from fused_vendor.ops.arguments import symbolic_integer
from fused_vendor.ops.attention_scoring import SCHEMA, Scoring, Window, check_sinks, scoring_options
from fused_vendor.ops.common import contiguous_rows
from fused_vendor.ops.packed_attention_reference import Operands, attend, gradients
from fused_vendor.runtime import dispatch
from fused_vendor.runtime.torch_ops import NAMESPACE


def _check_indices(name: str, tensor: Tensor, q: Tensor, form: str) -> None:
    checks.check_tensor(name, tensor, (torch.int32,))
    checks.check_device(name, tensor, q)
    checks.check_dims(name, tensor, form)


def _hint(name: str, value: Any) -> int:
    """It stays symbolic under a tracer, so that a new value needs no new graph."""
    if isinstance(value, Tensor) and not value.is_cpu:
        raise TypeError(
            f"{name} must be an integer, got a tensor on {value.device}, whose reading would wait"
        )
    return symbolic_integer(name, value)


def _ints(like: Tensor, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def _operands(tensors: Tensors) -> Operands:
    return Operands._make(tensors if len(tensors) == 7 else (*tensors[:3], None, *tensors[3:]))


def _family(tensors: Tensors, signatures: Signatures) -> Member | None:
    """An eighth signature is that of a tensor for the result. It must be just like a new one."""
    (q, _, v, *_), out = signatures, signatures[7:]
    member = by_sequences(signatures[:7])
    if not (member and out):
        return member
    is_like_new = out[0][0] == (*q[0][:2], v[0][-1]) and tensors[-1].is_contiguous()
    return ((member[0], out[0][2:]), member[1]) if is_like_new else None


def _gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    with disable_autocast():
        return gradients(grad, Operands(*arguments[:7]), Scoring(*arguments[7:]))


def _traced_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shapes = (q.shape, k.shape, v.shape, q.shape[1:2])
    return tuple(grad.new_empty(shape, dtype=torch.float32) for shape in shapes)


# As an operator, its loop stays out of compiled graphs, which would otherwise hold for few sizes.
BACKWARD = f"{NAMESPACE}::packed_attention_backward"
_PARAMETERS = ("Tensor grad", *[f"Tensor? {name}" for name in Operands._fields], *SCHEMA)
torch.library.define(BACKWARD, f"({', '.join(_PARAMETERS)}) -> (Tensor, Tensor, Tensor, Tensor)")
torch.library.impl(BACKWARD, "default", _gradients)
torch.library.register_fake(BACKWARD, _traced_gradients)


class PackedAttention(
    OpWithBackwardKernel[PackedAttentionProblem], CopiesOperands, DeclaresResults, FusedInTorch, HasFamilies
):
    key_form: str
    autocast_widened = ("sinks",)

    @abstractmethod
    def check_keys(self, sequences: int, *tensors: Any) -> None:
        """Checks the tensors that say where the keys are."""

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Scoring]:
        count = len(self.tensor_names)
        return arguments[:count], Scoring(*arguments[count + len(self.hints) :])

    def check(self, *arguments: Any) -> None:
        tensors, scoring = self._split(arguments)
        (q, k, v), (offsets, _, sinks), (_, k_name, v_name) = tensors[:3], tensors[-3:], self.tensor_names[:3]
        checks.check_tensor("q", q, checks.DTYPES)
        checks.check_dims("q", q, "tokens, H, D")
        for name, tensor in ((k_name, k), (v_name, v)):
            checks.check_operand(name, tensor, q)
            checks.check_dims(name, tensor, self.key_form)
        checks.check_shape(k_name, k, (*k.shape[:-1], q.shape[2]))
        checks.check_shape(v_name, v, (*k.shape[:-1], v.shape[-1]))
        if k.shape[-2] == 0 or q.shape[1] % k.shape[-2] != 0:
            raise ValueError(
                f"{k_name} must have a number of heads that divides {q.shape[1]}, got {k.shape[-2]}"
            )
        _check_indices("cu_seqlens_q", offsets, q, "sequences + 1")
        if offsets.shape[0] == 0:
            raise ValueError("cu_seqlens_q must have shape [sequences + 1], got [0]")
        self.check_keys(offsets.shape[0] - 1, *tensors)
        check_sinks(sinks, q, q.shape[1])
        scoring.check()

    def reference(self, *arguments: Any) -> Tensor:
        tensors, scoring = self._split(arguments)
        return attend(_operands(tensors), scoring, False)

    def in_torch(self, *arguments: Any) -> Tensor:
        tensors, scoring = self._split(arguments)
        can_read = type(tensors[-2]) is Tensor and tensors[-2].is_cpu and not torch.compiler.is_compiling()
        return attend(_operands(tensors), scoring, can_read)

    def gradients(self, call: Backward) -> Sequence[Tensor | None]:
        arguments = (call.grads[0], *_operands(call.tensors), *call.options[len(self.hints) :])
        *of_operands, of_sinks = torch.ops.fused_vendor.packed_attention_backward(*arguments)
        return *of_operands, *[None] * (len(call.tensors) - 4), of_sinks

    def results(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Output]:
        return [Output((q.shape[0], q.shape[1], v.shape[-1]), q.dtype)]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        return contiguous_rows(tensors, 3)

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> PackedAttentionProblem:
        tensors, out = tensors[: len(self.tensor_names)], tensors[len(self.tensor_names) :]
        options, (q, k, v), is_paged = self.with_rounded_hints(options), tensors[:3], tensors[1].dim() == 4
        return PackedAttentionProblem(
            device,
            q=Strided.of(q),
            k=Strided.of(k),
            v=Strided.of(v),
            table=Strided.of(tensors[3]) if is_paged else None,
            sequences=len(tensors[-3]) - 1,
            max_seqlen_q=options[0],
            max_seqlen_k=None if is_paged else options[1],
            out=Strided.of(out[0]) if out else None,
            **Scoring(*options[len(self.hints) :]).fields(q, tensors[-1]),
        )


class VarlenAttention(PackedAttention):
    name = "varlen_attention"
    tensor_names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "sinks")
    hints = ("max_seqlen_q", "max_seqlen_k")
    option_schema = ("SymInt max_seqlen_q", "SymInt max_seqlen_k", *SCHEMA)
    autocast_names = ("q", "k", "v")
    key_form = "keys, Hkv, D"
    implementations = (NativePackedAttention(paged=False), TritonPackedAttention())

    def check_keys(self, sequences: int, *tensors: Any) -> None:
        _check_indices("cu_seqlens_k", tensors[4], tensors[0], "sequences + 1")
        checks.check_shape("cu_seqlens_k", tensors[4], (sequences + 1,))

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        signatures.insert(3, None)
        return _family(tensors, signatures)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(
            queries: list[int], keys: list[int], heads: int, k_heads: int, width: int
        ) -> tuple[Any, ...]:
            q, k, v = make(queries[-1], heads, width), *[make(keys[-1], k_heads, width) for _ in range(2)]
            return q, k, v, _ints(q, queries), _ints(q, keys), queries[-1], keys[-1]

        yield Sample("plain", inputs([0, 70, 75], [0, 70, 75], 1, 1, 64))
        shaping = {"causal": True, "window": (40, None), "softcap": 2.0, "sinks": make(4), "scale": 0.2}
        yield Sample("shaped", inputs([0, 9, 9, 20], [0, 80, 83, 90], 4, 2, 64), shaping)
        yield Sample("window", inputs([0, 30, 50], [0, 30, 50], 2, 1, 72), {"window": (5, 7)})
        yield Sample("long_keys", inputs([0, 1], [0, 600], 2, 1, 64))


class PagedAttention(PackedAttention):
    name = "paged_attention"
    tensor_names = ("q", "k_cache", "v_cache", "block_table", "cu_seqlens_q", "seqlens_k", "sinks")
    hints = ("max_seqlen_q",)
    option_schema = ("SymInt max_seqlen_q", *SCHEMA)
    autocast_names = ("q", "k_cache", "v_cache")
    key_form = "pages, page size, Hkv, D"
    implementations = (NativePackedAttention(paged=True), TritonPackedAttention())

    def check_keys(self, sequences: int, *tensors: Any) -> None:
        q, _, _, table, _, lengths, _ = tensors
        _check_indices("block_table", table, q, "sequences, most pages")
        checks.check_shape("block_table", table, (sequences, table.shape[1]))
        _check_indices("seqlens_k", lengths, q, "sequences")
        checks.check_shape("seqlens_k", lengths, (sequences,))

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        return _family(tensors, signatures)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        def inputs(
            queries: list[int], keys: list[int], heads: int, k_heads: int, page: int
        ) -> tuple[Any, ...]:
            columns = -(-max(keys) // page)
            pages = len(keys) * columns
            q, k, v = make(queries[-1], heads, 64), *[make(pages, page, k_heads, 64) for _ in range(2)]
            table = _ints(q, [*reversed(range(pages))]).view(-1, columns)
            return q, k, v, table, _ints(q, queries), _ints(q, keys), queries[-1] + 1 - len(keys)

        yield Sample("decode", inputs([0, 1, 2], [70, 16], 4, 1, 16))
        shaping = {"window": (40, None), "softcap": 2.0, "sinks": make(4), "scale": 0.2}
        yield Sample("shaped", inputs([0, 20, 21], [60, 9], 4, 2, 16), shaping)
        yield Sample(
            "both_sides", inputs([0, 30, 33], [30, 50], 2, 1, 5), {"causal": False, "window": (5, 7)}
        )
        yield Sample("long_keys", inputs([0, 1], [600], 2, 1, 32))


VARLEN_ATTENTION, PAGED_ATTENTION = VarlenAttention(), PagedAttention()


@dispatch.register(VARLEN_ATTENTION)
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """`attention` within each of several sequences. q is [tokens, H, D], and k and v are [keys, Hkv, D].

    Sequence s has the rows from `cu_seqlens[s]` up to `cu_seqlens[s + 1]`, which are int32 and read on the
    device. Its last query lines up with its last key, for `causal` and `window`. Rows of no sequence give
    zeros. The two greatest lengths only help to choose a kernel.
    """
    if type(max_seqlen_q) is not int or type(max_seqlen_k) is not int:
        max_seqlen_q, max_seqlen_k = _hint("max_seqlen_q", max_seqlen_q), _hint("max_seqlen_k", max_seqlen_k)
    options = (max_seqlen_q, max_seqlen_k, *scoring_options(causal, scale, window, softcap))
    return dispatch.call(
        VARLEN_ATTENTION, (q, k, v, cu_seqlens_q, cu_seqlens_k, sinks), options, backend, config
    )


@dispatch.register(PAGED_ATTENTION)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    max_seqlen_q: int,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> Tensor:
    """`varlen_attention` on keys and values in caches of [pages, page size, Hkv, D], with any strides.

    Sequence s has `seqlens_k[s]` keys, those of its queries included, in the pages that row s of
    `block_table` lists. Whatever lies past that length, in the last page or in the table, has no effect.
    """
    if type(max_seqlen_q) is not int:
        max_seqlen_q = _hint("max_seqlen_q", max_seqlen_q)
    tensors = (q, k_cache, v_cache, block_table, cu_seqlens_q, seqlens_k, sinks)
    options = (max_seqlen_q, *scoring_options(causal, scale, window, softcap))
    return dispatch.call(PAGED_ATTENTION, tensors, options, backend, config)
