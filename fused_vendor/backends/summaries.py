"""What the attention kernels share that can take a mask's summary from an earlier launch."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.attention import AttentionProblem
from fused_vendor.core.problems.masks import SummaryForm


def _without_last_tensor(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors: run(*tensors[:-1])


class TakesSummary(Implementation[AttentionProblem]):
    """It goes before an implementation of `attention`, whose tensors the summary follows."""

    @abstractmethod
    def summary_form(self, problem: AttentionProblem, config: str) -> SummaryForm | None:
        """Of the summary that this launch would make for itself."""

    def prepare(self, problem: AttentionProblem, config: str) -> Launch:
        prepare = super().prepare  # type: ignore[safe-super]
        if problem.summary and problem.summary == self.summary_form(problem, config):
            return prepare(problem, config)
        # The sizes, or the tuning file, have led to another kernel than the summary was made for.
        launch = prepare(replace(problem, summary=None), config)
        resize = launch.resized
        resized = resize and (lambda sizes, tensors: _without_last_tensor(resize(sizes, tensors[:-1])))
        return replace(launch, run=_without_last_tensor(launch.run), resized=resized)
