import pytest

from fused_vendor.models import traces
from fused_vendor.runtime import dispatch, plan_cache


@pytest.fixture(autouse=True)
def _fused_on_the_cpu(request):
    """There the original code would run."""
    if not any(map(request.node.get_closest_marker, ("gpu", "unforced"))):
        request.getfixturevalue("as_on_a_hopper")


@pytest.fixture
def calls(monkeypatch):
    """For each op that runs: its name, its activation and the names of the tensors that it was given."""
    seen, real = [], plan_cache.run

    def spy(op, tensors, options, *rest):
        given = {name for name, tensor in zip(op.tensor_names, tensors, strict=True) if tensor is not None}
        seen.append((op.name, next((each for each in options if isinstance(each, str)), None), given))
        return real(op, tensors, options, *rest)

    monkeypatch.setattr(plan_cache, "run", spy)
    monkeypatch.setattr(dispatch, "_run_plan", spy)
    return seen


@pytest.fixture
def traced(monkeypatch):
    """The class's name for each trace that is begun."""
    names, real = [], traces.make

    def spy(arguments, *rest):
        names.append(type(arguments["module"]).__name__)
        return real(arguments, *rest)

    monkeypatch.setattr(traces, "make", spy)
    return names
