"""Outcomes in the tuning file."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest

from fused_vendor.runtime.tuning import outcomes, store
from fused_vendor.runtime.tuning.outcomes import RaceOutcome
from tests.races.support import A100, kept
from tests.support import H100, ROOT

STORED = ROOT / "tests" / "stored"
WON = RaceOutcome("linear + relu at [8, 64]", "calls", "version", "it won", "triton")
UNFINISHED = replace(WON, finding="the time ran out", backend=None, unfinished_in=30)


def test_a_file_from_before_races_keeps_its_entries_and_its_version(path):
    before = json.loads(shutil.copy(STORED / "tuning-v1.json", path).read_text())
    outcomes.save(path, H100, WON)
    assert json.loads(path.read_text()) == before | {"races": [asdict(WON)]}
    assert [*store.read(path, H100).values()] == before["entries"]


def test_a_stored_file_with_races_opens_whole_and_tuning_keeps_them(path):
    written = kept(shutil.copy(STORED / "tuning-v1-races.json", path))
    assert [*map(asdict, outcomes.read(path, A100, written[0]["version"]).values())] == written
    store.save(path, A100, json.loads((STORED / "tuning-v1.json").read_text())["entries"])
    assert kept(path) == written


@pytest.mark.parametrize("damage", [7, {}, {"backend": "opencl"}, {"unfinished_in": "long"}, {"calls": None}])
def test_an_outcome_that_is_not_understood_is_kept_and_not_used(damage, path):
    damaged = asdict(WON) | damage if damage and damage != 7 else damage
    with store.editing(path, A100) as content:
        content["races"] = [damaged]
    assert not outcomes.read(path, A100, WON.version)
    assert outcomes.save(path, A100, WON) == WON and kept(path) == [damaged, asdict(WON)]


def test_the_first_decision_stands(path):
    lost = replace(WON, backend=None)
    stood = [outcomes.save(path, A100, each) for each in (UNFINISHED, WON, lost, UNFINISHED)]
    assert stood == [UNFINISHED, WON, WON, WON] and kept(path) == [asdict(WON)]


def test_writers_at_once_lose_nothing(path):
    many = [replace(WON, calls=str(number)) for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda each: outcomes.save(path, A100, each), many)]
    assert outcomes.read(path, A100, WON.version) == {each.calls: each for each in many}


def test_other_versions_are_kept_until_they_are_the_oldest(path, monkeypatch):
    monkeypatch.setattr(outcomes, "MOST_KEPT", 2)
    for version in "abc":
        outcomes.save(path, A100, replace(WON, version=version))
    assert [each["version"] for each in kept(path)] == ["b", "c"]
