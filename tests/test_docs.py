import re

import pytest

from benchmarks import publish
from tests.support import ROOT, run_python


def test_the_readmes_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    output = run_python("-c", example + "assert y.isfinite().all() and z.isfinite().all()").stdout
    assert "linear1 with relu" in output


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_match_the_stored_results(page):
    assert publish.with_current_tables(page.read_text()) == page.read_text(), (
        "run python -m benchmarks.publish"
    )
