import re
import shutil

import pytest

from benchmarks import publish
from tests.support import ROOT, path_as_installed, run_python


def test_the_readmes_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script = example + "assert y.isfinite().all() and z.isfinite().all()"
    output = run_python("-c", script, PYTHONPATH=path_as_installed(tmp_path)).stdout
    assert "linear1: linear + relu" in output


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_match_the_stored_results(page):
    assert publish.with_current_tables(page.read_text()) == page.read_text(), (
        "run python -m benchmarks.publish"
    )


def apply_examples(root):
    """Makes every change that docs/extending.md shows. Each of its blocks starts with the name of a file."""
    page = (ROOT / "docs" / "extending.md").read_text()
    for language, name, code in re.findall(r"```(python|diff)\n# (\S+)\n(.*?)```", page, re.DOTALL):
        if language == "diff":
            hunks, code = code.split("@@\n"), (root / name).read_text()
            for lines in (hunk.splitlines(keepends=True) for hunk in hunks):
                old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
                assert code.count(old) == 1, f"{name} must hold this once:\n{old}"
                code = code.replace(old, new)
        (root / name).write_text(code)


@pytest.fixture
def extended(tmp_path):
    for folder in ("fused_vendor", "triton_kernels", "cpp"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    apply_examples(tmp_path)
    return tmp_path


@pytest.mark.opencl
def test_the_new_activation_works_on_opencl(extended):
    script = """
import torch, fused_vendor as fv
x = 3 * torch.randn(5, 200)
result = fv.bias_act(x, activation="hardswish", backend="opencl")
torch.testing.assert_close(result, torch.nn.functional.hardswish(x))
"""
    run_python("-c", script, cwd=extended)


def test_the_examples_of_extending_work(extended):
    script = """
import torch, fused_vendor as fv
for rows in (5, 70):
    x, up = 3 * torch.randn(2, rows, 200)
    result = fv.act_mul(x, up, activation="hardswish", backend="triton")
    torch.testing.assert_close(result, torch.nn.functional.hardswish(x) * up)
"""
    run_python("-c", script, cwd=extended, TRITON_INTERPRET=1)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
