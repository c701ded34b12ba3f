"""Notes all that a caller can tell about a call, and compares two such notes."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.programs.parts import Record

# Their error goes by the size of the terms that they add, and not by the size of each result.
_SUMS = ("mm", "linear", "matmul", "conv", "norm", "attention", "mean", "sum", "var", "softmax_backward")
_ROUNDED = (
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "sqrt",
    "exp",
    "erf",
    "tanh",
    "sigmoid",
    "lu",
    "softmax",
    "mish",
)


def _items(value):
    """None if it is no container."""
    if isinstance(value, (Record, SimpleNamespace)):
        return vars(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _tensors_in(value):
    inside = [tensor for each in (_items(value) or {}).values() for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else inside


def _places(tensor):
    """Those of its values in its storage."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    places = torch.arange(count).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return {*places.flatten().tolist()}


class Notes:
    """`facts` must be equal, and `values` close. Both go by a path, such as "call 1: result.hidden"."""

    def __init__(self):
        self.facts, self.values = {}, {}
        self.joinable = {}  # the pairs of dimensions that `view` can join. None may be lost.
        self._paths, self._by_storage = {}, {}  # the second keeps the keys of both alive

    def add(self, path, value):
        if isinstance(value, torch.Tensor):
            return self._add_tensor(path, value)
        if (items := _items(value)) is None:
            is_plain = value is None or isinstance(value, (int, float, str))
            self.facts[path] = repr(value) if is_plain else type(value).__name__
            return None
        self.facts[path] = (type(value).__name__, [*items])
        for key, each in items.items():
            self.add(f"{path}.{key}", each)
        return None

    def _add_tensor(self, path, tensor):
        self.facts[path] = (type(tensor).__name__, tensor.dtype, [*tensor.shape])
        self.facts[f"{path} requires grad"] = tensor.requires_grad
        self.facts[f"{path} is an inference tensor"] = tensor.is_inference()
        if not tensor.numel():
            return
        self.values[path] = tensor.detach().clone()
        strides = {dim: tensor.stride(dim) for dim in range(tensor.dim()) if tensor.shape[dim] > 1}
        self.facts[f"{path} has strides in the order"] = sorted(strides, key=strides.get, reverse=True)
        pairs = itertools.permutations(strides, 2)
        self.joinable[path] = {(i, j) for i, j in pairs if strides[i] == strides[j] * tensor.shape[j]}
        self.facts[f"{path} is the same object as"] = first = self._paths.setdefault(id(tensor), path)
        if first == path:
            storage = tensor.untyped_storage()
            neighbours = self._by_storage.setdefault(storage.data_ptr(), [])
            overlapping = [name for name, each, _ in neighbours if _places(each) & _places(tensor)]
            self.facts[f"{path} shares memory with"] = overlapping
            neighbours.append((path, tensor, storage))

    def add_gradients(self, path, model, result):
        """None is noted if the program has overwritten what autograd needs."""
        outputs = [each for each in _tensors_in(result) if each.requires_grad]
        if outputs and (parameters := dict(model.named_parameters())):
            with contextlib.suppress(RuntimeError):
                total = sum(each.float().sin().sum() for each in outputs)
                found = torch.autograd.grad(
                    total, [*parameters.values()], allow_unused=True, materialize_grads=True
                )
                self.values |= {f"{path} {name}": each for name, each in zip(parameters, found, strict=True)}

    def add_model(self, path, model):
        self.facts[f"{path} has the state"] = [*model.state_dict()]
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self.add(f"{path}.{name}", tensor)
        for name, module in model.named_modules():
            for key, value in vars(module).items():
                if not (key.startswith("_") or callable(value)):
                    self.add(f"{path}.{name}.{key}".replace("..", "."), value)

    def different_fact(self, expected):
        paths = dict.fromkeys([*expected.facts, *self.facts])
        for path in paths:
            ours, theirs = self.facts.get(path, "nothing"), expected.facts.get(path, "nothing")
            if ours != theirs:
                return f"{path}: {ours}, where the plain program has {theirs}"
        for path, pairs in expected.joinable.items():
            if lost := pairs - self.joinable[path]:
                return f"{path} has strides by which no view can join the dimensions {min(lost)}"
        return None

    def distance(self, expected, path):
        """The largest difference, as a part of the largest expected value."""
        ours, theirs = self.values.get(path), expected.values[path]
        if ours is None or ours.shape != theirs.shape:
            return math.inf
        if torch.equal(ours, theirs):
            return 0.0
        difference = (ours.double() - theirs.double()).abs().nan_to_num(math.inf, math.inf).max()
        return (difference / theirs.double().abs().max().clamp(min=1e-30)).item()


class OtherRoundings(TorchDispatchMode):
    """Moves each computed value by about a rounding, to show how far a right result may be from another.

    Casts and copies stay exact, so a program that loses one has no excuse.
    """

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__.partition(".")[0]
        is_sum = any(each in name for each in _SUMS)
        if not function.is_view and (is_sum or any(each in name for each in _ROUNDED)):
            for tensor in result if isinstance(result, tuple) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel():
                    self._move(tensor, is_sum)
        return result

    def _move(self, tensor, is_sum):
        step = max(torch.finfo(tensor.dtype).eps, 4 * torch.finfo(torch.float32).eps)
        noise = (torch.rand(tensor.shape, generator=self.generator) * 2 - 1) * step
        size = tensor.abs() + (tensor.float().abs().mean() if is_sum else 0)
        tensor.data.copy_(tensor + (noise * size).nan_to_num(0, 0, 0))
