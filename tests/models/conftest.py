import pytest

from fused_vendor.runtime import dispatch


@pytest.fixture(autouse=True)
def _fused_on_the_cpu(request):
    """There the original code would run."""
    if not any(map(request.node.get_closest_marker, ("gpu", "unforced"))):
        request.getfixturevalue("as_on_a_hopper")


@pytest.fixture
def calls(monkeypatch):
    """For each op that runs: its name, its activation and the names of the tensors that it was given."""
    seen, real = [], dispatch.call

    def spy(op, tensors, options, *rest):
        given = {name for name, tensor in zip(op.tensor_names, tensors, strict=True) if tensor is not None}
        seen.append((op.name, next((each for each in options if isinstance(each, str)), None), given))
        return real(op, tensors, options, *rest)

    monkeypatch.setattr(dispatch, "call", spy)
    return seen
