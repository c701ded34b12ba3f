"""The weight format that docs/extending.md adds, in a copy of the package that has only that file more."""

import re
import shutil

from tests.support import ROOT, run_python


def test_one_file_adds_a_format(tmp_path):
    for folder in ("fused_vendor", "triton_kernels", "cpp", "tests"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("stored")
        )
    page = ROOT / "docs" / "extending.md"
    ((name, code),) = re.findall(r"```python\n# (\S+/formats/\S+)\n(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / name).write_text(code)
    arguments = (
        "-q",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        "tests/new_format.py",
        shutil.copy(page, tmp_path),
    )
    assert " passed" in run_python("-m", "pytest", "--doctest-glob=*.md", *arguments, cwd=tmp_path).stdout
