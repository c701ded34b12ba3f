"""What every back end's GEMM inherits, so that none can ignore an operand."""

from abc import abstractmethod
from typing import ClassVar, final

from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.op import Implementation
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline


class GemmImplementation(Implementation[GemmProblem]):
    # The operands of a GemmProblem that its kernels apply. It declines a problem that has any other.
    operands: ClassVar[tuple[str, ...]]
    format: str | None = None  # of the quantised weights that they read
    takes_empty_k: ClassVar[bool] = False

    @final
    def decline(self, problem: GemmProblem) -> Decline | None:
        if problem.format and problem.format.name != self.format:
            return Decline("unsupported_operand", f"it takes no {problem.format.name} weights")
        if unknown := [name for name in problem.operands if name not in self.operands]:
            return Decline("unsupported_operand", f"its kernels do not apply {' or '.join(unknown)}")
        if problem.k == 0 and not self.takes_empty_k:
            return Decline("empty_reduction", "K must be at least 1")
        return decline_extents(problem.m, problem.n, problem.k) or self.decline_known(problem)

    @abstractmethod
    def decline_known(self, problem: GemmProblem) -> Decline | None:
        """Its other limits, for a problem whose operands it knows."""
