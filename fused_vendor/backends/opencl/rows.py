"""`bias_act`, `layer_norm` and the softmaxes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fused_vendor.backends.opencl.calls import KernelCall, OpenCLImplementation, Scalar, entry
from fused_vendor.backends.opencl.driver import Limits
from fused_vendor.backends.opencl.operands import Operand, type_code
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.layouts import VECTOR_BYTES, Output
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.rows import RowOperand, RowProblem

# A smaller team shares its work-group with others, on a device that has room for that.
LEAST_GROUP_ITEMS = 128
# With more chunks in a row, the work-items' running sums would lose accuracy.
MOST_CPU_CHUNKS = 64


class Shape(NamedTuple):
    """A configuration: the rows in a work-group, the work-items in a row, and the values that each holds."""

    rows: int
    team: int
    values: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.team}_v{self.values}"

    @classmethod
    def named(cls, name: str) -> "Shape":
        return cls(*map(int, name.replace("_v", "x").split("x")))


def _operand(problem: RowProblem, operand: RowOperand | None) -> Operand | None:
    if operand is None:
        return None
    rows = reversed([*zip(problem.row_sizes, operand.row_strides, strict=True)])
    return Operand.of(operand.dtype, [*rows, (problem.width, operand.col_stride)])


class OpenCLRows(OpenCLImplementation[RowProblem]):
    operand_names: tuple[str, ...]  # the fields of the problem that the kernel takes, in order
    scalars: Callable[[RowProblem], Sequence[Scalar]]  # those that follow the numbers of rows and columns

    def groups(self, problem: RowProblem, shape: Shape, held: int) -> int:
        return math.ceil(problem.rows / shape.rows)

    def result(self, problem: RowProblem) -> Output:
        return Output(problem.shape, problem.dtype)

    def configs_on(self, problem: RowProblem, limits: Limits) -> Sequence[str]:
        """A GPU does best with a team that just holds the row, and a CPU with a small one."""
        # The two exchanges of a reduction take up to 32 bytes for each work-item.
        most = 2 ** int(math.log2(min(limits.group_items, limits.local_bytes // 32)))

        def shape(team: int, values: int) -> Shape:
            team = min(team, most)
            return Shape(max(1, min(most, LEAST_GROUP_ITEMS) // team), team, values)

        def holding(values: int, largest: int) -> Shape:
            return shape(
                min(largest, max(16, power_of_two_at_least(math.ceil(problem.width / values)))), values
            )

        is_long = problem.width > 16 * 16 * MOST_CPU_CHUNKS
        for_cpus = [shape(256 if is_long else 16, 16)]
        for_gpus = [holding(16, 256), holding(32, 256), holding(32, 1024), holding(16, 1024)]
        if problem.dtype.itemsize == 2:  # as many bytes in flight as in fp32
            for_gpus.insert(0, holding(32, 256))
        if problem.width > 256 * 16:
            for_gpus.insert(0, holding(32, 512))
        return [*dict.fromkeys(each.name for each in [*for_cpus * limits.is_cpu, *for_gpus])]

    def kernel_call(self, problem: RowProblem, config: str) -> KernelCall:
        shape, result = Shape.named(config), self.result(problem)
        operands = {
            "x": _operand(problem, problem.x),
            "other": _operand(problem, problem.other),
            "weight": Operand.matrix(problem.weight, 1, problem.width),
            "bias": Operand.matrix(problem.bias, 1, problem.width),
        }
        pack = VECTOR_BYTES // problem.dtype.itemsize
        if not all(each.has_whole_packs(pack) for each in operands.values() if each):
            pack = 1
        packs = max(1, shape.values // pack)
        defines = {
            "ITEMS": shape.rows * shape.team,
            "TEAM": shape.team,
            "PACK": pack,
            "PACKS": packs,
            # With these types known, no branch stands between the large loads.
            **{f"{name.upper()}_TYPE": type_code(operand) for name, operand in operands.items()},
        }
        return KernelCall(
            self.entries[0],
            defines,
            self.groups(problem, shape, packs * pack),
            defines["ITEMS"],
            [operands[name] for name in self.operand_names],
            Operand.of(result.dtype, [(problem.rows * problem.width, 1)]),
            result,
            (problem.rows, problem.width, *self.scalars(problem)),
        )


class OpenCLBiasAct(OpenCLRows):
    """It reduces nothing, so its work-groups run straight through the rows as one long row."""

    entries = (entry("bias_act", "bias_act"),)
    operand_names = ("x", "bias", "other")

    def configs_on(self, problem: RowProblem, limits: Limits) -> Sequence[str]:
        return [Shape(1, min(256, limits.group_items), values).name for values in (8, 16)]

    def groups(self, problem: RowProblem, shape: Shape, held: int) -> int:
        return math.ceil(problem.rows * problem.width / (shape.team * held))

    def result(self, problem: RowProblem) -> Output:
        return Output(problem.shape, problem.sum_dtype)

    def scalars(self, problem: RowProblem) -> Sequence[Scalar]:
        return (ACTIVATIONS.index(problem.activation),)


class OpenCLLayerNorm(OpenCLRows):
    entries = (entry("layer_norm", "layer_norm"),)
    operand_names = ("x", "weight", "bias")

    def scalars(self, problem: RowProblem) -> Sequence[Scalar]:
        return float(problem.eps), ACTIVATIONS.index(problem.activation)


class OpenCLSoftmax(OpenCLRows):
    entries = (entry("softmax", "softmax"),)
    operand_names = ("x", "other")

    def scalars(self, problem: RowProblem) -> Sequence[Scalar]:
        return float(problem.scale), int(problem.log)
