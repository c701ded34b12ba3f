import pytest
import torch

from tests.races.support import as_in_a_new_process


@pytest.fixture(autouse=True)
def path(_seeded_and_untuned, tmp_path, monkeypatch):
    """The tuning file, which does not exist yet."""
    monkeypatch.setenv("FUSED_VENDOR_TUNING_FILE", str(file := tmp_path / "tuning.json"))
    monkeypatch.delenv("FUSED_VENDOR_RACE_SECONDS", raising=False)
    as_in_a_new_process()
    with torch.no_grad():
        yield file
    as_in_a_new_process()
