import csv
import json
import os
import shutil

import pytest

from benchmarks.superset_map import __main__ as command
from fused_vendor.core.op import OPS
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("superset_map")
STORED = ROOT / "tests" / "stored" / "benchmark-v1.json"
ODD_NAME = '=1+1,"</script><img src=x onerror=alert(1)>\n{{map}} ×'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("map"), json.loads(STORED.read_text())
    results["cases"][0]["name"] = ODD_NAME
    (folder / "odd.json").write_text(json.dumps(results))
    command.main([str(STORED), str(folder / "odd.json"), "--output", str(folder)])
    return folder


def test_every_op_is_linked_to_back_ends_kernels_and_tests(folder):
    content = json.loads((folder / "superset_map.json").read_text())
    ids = {node["id"] for node in content["nodes"]}
    assert all({edge["source"], edge["target"]} <= ids for edge in content["edges"])
    for name in OPS:
        kinds = {
            edge["kind"] for edge in content["edges"] if f"Op:{name}" in (edge["source"], edge["target"])
        }
        assert kinds >= {"IMPLEMENTS", "LAUNCHES", "TESTS"}, name
    auto = next(row for row in json.loads(STORED.read_text())["cases"][0]["paths"] if row["path"] == "auto")
    timed = next(edge for edge in content["edges"] if edge["properties"].get("path") == "auto")
    assert (timed["target"], timed["properties"]["p50_us"]) == ("Backend:native", auto["p50_us"])


def test_the_csv_files_hold_the_whole_map_and_no_formula(folder):
    content = json.loads((folder / "superset_map.json").read_text())
    nodes, edges = (
        list(csv.DictReader((folder / "neo4j" / name).read_text(encoding="utf-8").splitlines()))
        for name in ("nodes.csv", "relationships.csv")
    )
    assert [row["id:ID"] for row in nodes] == [node["id"] for node in content["nodes"]]
    assert [row[":END_ID"] for row in edges] == [edge["target"] for edge in content["edges"]]
    assert any(row["name"].startswith("'" + ODD_NAME.replace("\n", " ")) for row in nodes)
    assert not any(cell.startswith(tuple("=+-@")) for row in nodes + edges for cell in row.values())


@pytest.mark.parametrize("name", ["superset_map.json", "neo4j/nodes.csv"])
def test_it_replaces_nothing_but_an_earlier_map(tmp_path, name, capsys):
    (tmp_path / "neo4j").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit):
        command.main([str(STORED), "--output", str(tmp_path)])
    assert "replaces only an earlier map" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("cases", ['[{"name": "a"}]', "["])
def test_damaged_results_get_a_message(tmp_path, cases, monkeypatch, capsys):
    monkeypatch.setattr(command.test_links, "collect", lambda root: {})
    (tmp_path / "a.json").write_text(
        f'{{"format": "fused-vendor-benchmark", "version": 1, "cases": {cases}}}'
    )
    with pytest.raises(SystemExit):
        command.main([str(tmp_path / "a.json"), "--output", str(tmp_path / "map")])
    assert "a.json" in capsys.readouterr().err
    assert not (tmp_path / "map").exists()


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not os.environ.get("REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if not chromium:
            pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_context(offline=True).new_page()


def test_the_page_works_offline_and_keeps_names_as_text(folder, page):
    address, events = (folder / "html" / "superset_map.html").as_uri(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.goto(address)

    def shown(kind):
        return page.locator(f"section[data-kind={kind}] button:visible span").all_text_contents()

    assert shown("Op") == sorted(OPS)
    page.locator("#map").get_by_text("attention", exact=True).click()
    assert shown("Backend") == ["native", "triton", "torch"]
    assert {"triton_kernels/attention.py", "cpp/native_fused/attention/prefill.cu"} <= {*shown("Kernel")}
    assert all("attention" in each for each in shown("Kernel"))
    assert "compiles only" in page.inner_text("#details")
    assert page.locator("path.chosen").count() == sum(
        len(shown(kind)) for kind in ("Backend", "Kernel", "Test")
    )

    page.keyboard.press("Escape")
    page.fill("#search", "ONERROR")
    assert not shown("Op")
    page.locator("section button:visible").click()
    assert page.text_content("#details h2").startswith(ODD_NAME)
    assert page.locator("img").count() == 0
    assert events == [address]
