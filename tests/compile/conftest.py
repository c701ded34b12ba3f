import pytest
import torch


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, module, *rest, **named: module.forward
    )
