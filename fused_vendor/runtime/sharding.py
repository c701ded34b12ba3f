"""The GEMM ops on DTensors. Importing this imports torch.distributed, so it waits for the first DTensor.

The rules work on local shards, not through `register_sharding`: that can only make DTensor gather a
row-parallel weight, since the epilogue must wait for the reduction.
"""

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_vendor.core.activations import activate
from fused_vendor.core.formats import FORMATS
from fused_vendor.core.layouts import dense_strides
from fused_vendor.core.op import OPS, Op, Options, Tensors
from fused_vendor.core.quantized import Quantized, parts_of, unchecked
from fused_vendor.core.schemes import SPAN, along_rows
from fused_vendor.runtime import plan_cache, torch_ops
from fused_vendor.runtime.observers import observer_of
from fused_vendor.runtime.planning import stage_configs

GEMM_OPS = ("linear", "gated_linear", "mlp")
Choice = tuple[str, str | None]  # a back end and a config
Matrix = Any  # x or a weight, whole or local: a tensor or a Quantized


class _Split:
    """How the work of x @ weight.T is divided along each dimension of the mesh."""

    def __init__(self, x: Matrix, weight: Matrix) -> None:
        x, weight = [each.data if type(each) is Quantized else each for each in (x, weight)]
        self.mesh, self.last = weight.device_mesh, x.dim() - 1
        self.shape = (*x.shape[:-1], weight.shape[0])
        # Of the product: Partial is row-parallel, and a shard of the last dimension column-parallel.
        self.product = [
            self._placement(ours, theirs)
            for ours, theirs in zip(x.placements, weight.placements, strict=True)
        ]
        self.result = [Replicate() if each.is_partial() else each for each in self.product]
        self.is_reduced = any([each.is_partial() for each in self.product])

    def _placement(self, of_x: Placement, of_weight: Placement) -> Placement:
        if type(of_weight) is Shard:
            return Shard(self.last) if of_weight.dim == 0 else Partial()
        return of_x if type(of_x) is Shard and of_x.dim != self.last else Replicate()

    def _local(self, tensor: DTensor, placements: list[Any], work: list[Placement]) -> torch.Tensor:
        # Ranks that hold the same operand but do different work each get a part of its gradient.
        grads = [
            Partial() if each.is_replicate() and not job.is_replicate() else each
            for each, job in zip(placements, work, strict=True)
        ]
        return tensor.redistribute(self.mesh, placements).to_local(grad_placements=grads)

    def _local_matrix(self, matrix: Matrix, placements: list[Any]) -> Matrix:
        if type(matrix) is not Quantized:
            return self._local(matrix, placements, self.product)
        parts: list[Any] = parts_of(matrix)
        data, span = parts[0], FORMATS[matrix.format].group_size(matrix.shape[-1], matrix.scale)
        # gloo cannot send every dtype, so the bytes travel.
        own, layout = (
            data.detach().to_local().view(torch.uint8),
            {"shape": data.shape, "stride": data.stride()},
        )
        as_bytes = DTensor.from_local(own, self.mesh, data.placements, **layout)
        local = self._local(as_bytes, placements, self.product).view(data.dtype)
        scale, *zeros = [self._local_scale(each, data.shape, span, placements) for each in parts[1:]]
        return unchecked(local, scale, matrix.dtype, matrix.format, *zeros)

    def _local_scale(self, scale: DTensor, shape: torch.Size, span: int, of_data: list[Any]) -> torch.Tensor:
        """A scale is cut where its data is, along each dimension where it has more than one value."""

        def splits_a_span(dim: int, span: int) -> bool:
            ranks = math.prod([self.mesh.size(i) for i, each in enumerate(of_data) if each.is_shard(dim)])
            return ranks > 1 and scale.shape[dim] not in (1, shape[dim]) and shape[dim] % (span * ranks) != 0

        whole = [Replicate()] * len(of_data)
        if scale.dim() == 0:
            return self._local(scale, whole, self.product)
        if splits_a_span(len(shape) - 1, span):
            raise ValueError(
                f"with group or block scales, each rank's part of K must be a multiple of {span}, "
                f"got K={shape[-1]} on a mesh of shape {list(self.mesh.shape)}"
            )
        if len(shape) == 2 and splits_a_span(0, SPAN):  # each row takes its block's scales with it
            by_row = along_rows(scale.redistribute(self.mesh, whole).to_local(), shape)
            scale = DTensor.from_local(by_row, self.mesh, whole)
        placements = [
            each if each.is_shard() and scale.shape[each.dim] > 1 else Replicate() for each in of_data
        ]
        return self._local(scale, placements, self.product)

    def local_x(self, x: Matrix) -> Matrix:
        placements = [
            Shard(self.last) if each.is_partial() else Replicate() if each.is_shard(self.last) else each
            for each in self.product
        ]
        return self._local_matrix(x, placements)

    def local_weight(self, weight: Matrix) -> Matrix:
        placements = [
            Shard(1) if each.is_partial() else Shard(0) if each.is_shard(self.last) else Replicate()
            for each in self.product
        ]
        return self._local_matrix(weight, placements)

    def local_operand(self, operand: DTensor | None) -> torch.Tensor | None:
        """Of the epilogue, which broadcasts to the result."""
        if operand is None:
            return None

        def placement(of_result: Placement) -> Placement:
            if not isinstance(of_result, Shard):
                return Replicate()
            dim = of_result.dim - len(self.shape) + operand.dim()
            return Shard(dim) if dim >= 0 and operand.shape[dim] == self.shape[of_result.dim] else Replicate()

        return self._local(operand, [placement(each) for each in self.result], self.result)

    def _joined(self, local: torch.Tensor, placements: list[Placement]) -> DTensor:
        shape = torch.Size(self.shape)
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=dense_strides(shape))

    def reduced(self, product: torch.Tensor) -> torch.Tensor:
        local = self._joined(product, self.product).redistribute(self.mesh, self.result).to_local()
        return local * 1  # waits for the collective, and gives a plain tensor

    def whole(self, result: torch.Tensor) -> DTensor:
        return self._joined(result, self.result)


def _on_shards(op: Op[Any], tensors: Tensors, options: Options, choice: Choice) -> torch.Tensor:
    run = torch_ops.call if observer_of(tensors) else plan_cache.run
    return run(op, tensors, options, *choice)


def _gemm(name: str, matrices: list[Matrix], rest: Tensors, activation: Any, choice: Choice) -> torch.Tensor:
    """`matrices` are x and the weights, and `rest` the op's other tensors."""
    x, *weights = matrices
    if type(weights[0]) is not Quantized:
        return _on_shards(OPS[name], (*matrices, *rest), (activation,), choice)
    op: Any = OPS[name].in_format[weights[0].format]
    tensors, options = op.flattened(x, weights, rest, activation)
    return _on_shards(op, tensors, options, choice)


def _summed_product(split: _Split, x: Matrix, weight: Matrix, choice: Choice) -> torch.Tensor:
    return split.reduced(_gemm("linear", [x, weight], (None, None, None), None, choice))


def _linear(x: Matrix, weight: Matrix, rest: Tensors, activation: str | None, choice: Choice) -> DTensor:
    split = _Split(x, weight)
    x, weight = split.local_x(x), split.local_weight(weight)
    bias, scale, residual = [split.local_operand(each) for each in rest]
    if not split.is_reduced:
        return split.whole(_gemm("linear", [x, weight], (bias, scale, residual), activation, choice))
    sums, bias_act = _summed_product(split, x, weight, choice), OPS["bias_act"]
    if scale is None:
        return split.whole(_on_shards(bias_act, (sums, bias, residual), (activation,), ("auto", None)))
    scaled = _on_shards(bias_act, (sums, bias, None), (activation,), ("auto", None)) * scale
    return split.whole(scaled if residual is None else scaled + residual)


def _gated_linear(matrices: list[Matrix], rest: Tensors, activation: str | None, choice: Choice) -> DTensor:
    split = _Split(*matrices[:2])
    x, weights = split.local_x(matrices[0]), [split.local_weight(each) for each in matrices[1:]]
    biases = tuple([split.local_operand(each) for each in rest])
    if not split.is_reduced:
        return split.whole(_gemm("gated_linear", [x, *weights], biases, activation, choice))
    sums = [_summed_product(split, x, weight, choice) for weight in weights]
    gate, up = [each if bias is None else each + bias for each, bias in zip(sums, biases, strict=True)]
    return split.whole(activate(gate, activation) * up)


def call(op: Any, tensors: Tensors, options: Options, backend: str, config: str | None) -> DTensor:
    """The arguments have passed the op's own checks."""
    kind = op.function.__name__
    if kind not in GEMM_OPS:
        raise TypeError(
            f"{op.name} must be given local tensors, got a DTensor. Only {', '.join(GEMM_OPS)} take those"
        )
    if op.format and (op.format.packing > 1 or op.format.storage.itemsize > 1):
        raise TypeError(f"{op.name} must be given local tensors, got a DTensor. Packed rows cannot be cut")
    for name, tensor in zip(op.tensor_names, tensors, strict=True):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(f"{name} must be a DTensor, as another argument is, got {type(tensor).__name__}")
        if tensor is not None and tensor.device_mesh != tensors[0].device_mesh:
            raise ValueError(f"{name} must be on x's mesh, got {tensor.device_mesh}")
    count, gathered = 1 + len(op.weight_names), op.gathered(*tensors, *options)
    matrices, rest = [*gathered[:count]], gathered[count:-1]
    if kind == "linear":
        return _linear(matrices[0], matrices[1], rest, options[0], (backend, config))
    if kind == "gated_linear":
        return _gated_linear(matrices, rest, options[0], (backend, config))
    (x, w1, w2), (b1, b2, residual) = matrices, rest
    first, second = stage_configs(config, 2)
    hidden = _linear(x, w1, (b1, None, None), options[0], (backend, first))
    return _linear(hidden, w2, (b2, None, residual), None, (backend, second))
