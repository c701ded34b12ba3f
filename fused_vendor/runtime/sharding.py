"""The GEMM ops on DTensors. Importing this imports torch.distributed, so it waits for the first DTensor.

The rules work on local shards, not through `register_sharding`: that can only make DTensor gather a
row-parallel weight, since the epilogue must wait for the reduction.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fused_vendor.core.activations import activate
from fused_vendor.core.op import OPS, Op, Options, Tensors
from fused_vendor.runtime import plan_cache, torch_ops
from fused_vendor.runtime.observers import observer_of
from fused_vendor.runtime.planning import stage_configs

GEMM_OPS = ("linear", "gated_linear", "mlp")
Choice = tuple[str, str | None]  # a back end and a config


class _Split:
    """How the work of x @ weight.T is divided along each dimension of the mesh."""

    def __init__(self, x: DTensor, weight: DTensor) -> None:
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

    def local_x(self, x: DTensor) -> torch.Tensor:
        placements = [
            Shard(self.last) if each.is_partial() else Replicate() if each.is_shard(self.last) else each
            for each in self.product
        ]
        return self._local(x, placements, self.product)

    def local_weight(self, weight: DTensor) -> torch.Tensor:
        placements = [
            Shard(1) if each.is_partial() else Shard(0) if each.is_shard(self.last) else Replicate()
            for each in self.product
        ]
        return self._local(weight, placements, self.product)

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
        strides = [1]
        for size in self.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(self.shape), stride=tuple(strides)
        )

    def reduced(self, product: torch.Tensor) -> torch.Tensor:
        local = self._joined(product, self.product).redistribute(self.mesh, self.result).to_local()
        return local * 1  # waits for the collective, and gives a plain tensor

    def whole(self, result: torch.Tensor) -> DTensor:
        return self._joined(result, self.result)


def _on_shards(name: str, tensors: Tensors, activation: str | None, choice: Choice) -> torch.Tensor:
    run = torch_ops.call if observer_of(tensors) else plan_cache.run
    return run(OPS[name], tensors, (activation,), *choice)


def _summed_product(split: _Split, x: torch.Tensor, weight: torch.Tensor, choice: Choice) -> torch.Tensor:
    return split.reduced(_on_shards("linear", (x, weight, None, None, None), None, choice))


def _linear(tensors: Tensors, activation: str | None, choice: Choice) -> DTensor:
    split = _Split(*tensors[:2])
    x, weight = split.local_x(tensors[0]), split.local_weight(tensors[1])
    bias, scale, residual = [split.local_operand(each) for each in tensors[2:]]
    if not split.is_reduced:
        return split.whole(_on_shards("linear", (x, weight, bias, scale, residual), activation, choice))
    sums = _summed_product(split, x, weight, choice)
    if scale is None:
        return split.whole(_on_shards("bias_act", (sums, bias, residual), activation, ("auto", None)))
    scaled = _on_shards("bias_act", (sums, bias, None), activation, ("auto", None)) * scale
    return split.whole(scaled if residual is None else scaled + residual)


def _gated_linear(tensors: Tensors, activation: str | None, choice: Choice) -> DTensor:
    x, gate_weight, up_weight, gate_bias, up_bias = tensors
    split = _Split(x, gate_weight)
    x, weights = split.local_x(x), [split.local_weight(gate_weight), split.local_weight(up_weight)]
    biases = [split.local_operand(gate_bias), split.local_operand(up_bias)]
    if not split.is_reduced:
        return split.whole(_on_shards("gated_linear", (x, *weights, *biases), activation, choice))
    sums = [_summed_product(split, x, weight, choice) for weight in weights]
    gate, up = [each if bias is None else each + bias for each, bias in zip(sums, biases, strict=True)]
    return split.whole(activate(gate, activation) * up)


def call(op: Op[Any], tensors: Tensors, options: Options, backend: str, config: str | None) -> DTensor:
    """The arguments have passed the op's own checks."""
    if op.name not in GEMM_OPS:
        raise TypeError(
            f"{op.name} must be given local tensors, got a DTensor. Only {', '.join(GEMM_OPS)} take those"
        )
    for name, tensor in zip(op.tensor_names, tensors, strict=True):
        if tensor is not None and not isinstance(tensor, DTensor):
            raise TypeError(f"{name} must be a DTensor, as another argument is, got {type(tensor).__name__}")
        if tensor is not None and tensor.device_mesh != tensors[0].device_mesh:
            raise ValueError(f"{name} must be on x's mesh, got {tensor.device_mesh}")
    if op.name != "mlp":
        return (_linear if op.name == "linear" else _gated_linear)(tensors, options[0], (backend, config))
    x, w1, w2, b1, b2, residual = tensors
    first, second = stage_configs(config, 2)
    hidden = _linear((x, w1, b1, None, None), options[0], (backend, first))
    return _linear((hidden, w2, b2, None, residual), None, (backend, second))
