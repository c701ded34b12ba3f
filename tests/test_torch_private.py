"""torch's private names stay in two places, so that a new torch can break only those."""

import ast
import re

import pytest
import torch

from fused_vendor.core import torch_private
from tests.support import ROOT

PRIVATE_PART = re.compile(r"\._(?!_)")


def private_names(source):
    """The private names that are imported from torch, or read from something that was."""
    nodes = list(ast.walk(ast.parse(source)))
    imported, used = {}, []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: prefix + each.name for each in node.names}
        elif isinstance(node, ast.Attribute):
            used.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
            used.append(".".join(ast.unparse(each).strip("'") for each in node.args[:2]))
    resolved = [imported.get(root, root) + dot + rest for root, dot, rest in (n.partition(".") for n in used)]
    return {n for n in [*imported.values(), *resolved] if n.startswith("torch.") and PRIVATE_PART.search(n)}


def test_only_two_places_use_private_names():
    users = [path for path in (ROOT / "fused_vendor").rglob("*.py") if private_names(path.read_bytes())]
    places = {path.relative_to(ROOT / "fused_vendor").parts[:2] for path in users}
    assert places == {("core", "dynamo_private"), ("core", "torch_private.py")}


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.Graph",
        "import torch; getattr(torch, '_C')",
        "import torch.utils._pytree as pytree",
        "from torch.autograd import forward_ad; forward_ad._current_level",
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert private_names(source)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_a_cuda_build_has_every_name():
    assert not [name for name, value in vars(torch_private).items() if value is None and name[0] != "_"]
