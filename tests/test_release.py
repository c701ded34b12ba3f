"""What was written or saved with an earlier release still works. Additions pass, and changes fail.

tests/release/record.py made each folder tests/stored/release-*. Their files are never edited.
"""

import ast
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import fused_vendor as fv
import fused_vendor.extras
from benchmarks import result_file
from benchmarks.superset_map import export, graph
from tests.release import probes

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(STORED.glob("release-*"))
ACROSS_CPUS = {"rtol": 1e-4, "atol": 1e-4}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "interface.json").read_text())


def broken_parameters(old, new):
    """Those that could make a call to the old signature fail, or mean something else."""

    def is_kept(name, kind, default):
        if name not in new or (kind in POSITIONAL and list(old).index(name) != list(new).index(name)):
            return False
        widened = kind if kind.startswith("VAR_") else "POSITIONAL_OR_KEYWORD"
        return new[name][0] in (kind, widened) and default in (None, new[name][1])

    required = [name for name, (kind, default) in new.items() if default is None and "VAR_" not in kind]
    return [name for name in old if not is_kept(name, *old[name])] + [n for n in required if n not in old]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda x, eps=1, more=0, *, out=None, also=2: 0, []),
        (lambda x=0, eps=1, out=None, **more: 0, []),
        (lambda x, eps=2, *, out=None: 0, ["eps"]),
        (lambda x, more=0, eps=1, *, out=None: 0, ["eps"]),
        (lambda x, *, eps=1, out=None: 0, ["eps"]),
        (lambda y, eps=1, *, more: 0, ["x", "out", "y", "more"]),
    ],
)
def test_the_comparison_of_signatures_allows_only_additions(function, broken):
    old = probes.parameters(lambda x, eps=1, *, out=None: 0)
    assert broken_parameters(old, probes.parameters(function)) == broken


def test_public_names_keep_their_signatures(promised):
    for name, old in promised["signatures"].items():
        module, _, attribute = name.rpartition(".")
        assert ".kernels." in module or attribute in importlib.import_module(module).__all__
        assert not broken_parameters(old, probes.parameters(probes.public(name))), name
    assert issubclass(fv.BackendError, RuntimeError)


def test_results_keep_their_fields(promised):
    fields = probes.result_fields()
    for name, old in promised["results"].items():
        assert set(old) <= set(fields[name]), name


def test_operators_keep_their_schemas(promised):
    for old in map(torch._C.parse_schema, promised["schemas"]):
        new = probes.schema_of(old.name.partition("::")[2])
        assert new.is_backward_compatible_with(old), f"{old} became {new}"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_command_lines_are_still_accepted(promised, capsys):
    for module, lines in promised["commands"].items():
        parser = probes.parser_of(module)
        for line in lines:
            try:
                parser.parse_args(line.split())
            except SystemExit:
                pytest.fail(f"python -m {module} {line}\n{capsys.readouterr().err}")


def test_reason_codes_keep_their_spelling(promised):
    """Most need a GPU or a broken toolchain to occur, so they are looked for in the source."""
    trees = [ast.parse(path.read_bytes()) for path in Path(fv.__file__).parent.rglob("*.py")]
    constants = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert not set(promised["reasons"]) - constants


@pytest.mark.parametrize(
    "on_opencl", [False, pytest.param(True, marks=pytest.mark.opencl)], ids=["cuda", "opencl"]
)
def test_calls_still_take_their_configurations(release, promised, on_opencl):
    """But for the first release's native tiles, some of which are gone. Later records hold the others."""
    refused, may_be_gone = [], ("pingpong_", "cooperative_") * (release.name == "release-0.1.0")
    for call in [each for each in promised["configurations"] if (each["backend"] == "opencl") == on_opencl]:
        implementation, problem = probes.implementation_and_problem(call)
        names = [n for n in call["names"] if call["backend"] != "native" or not n.startswith(may_be_gone)]
        taken = (
            []
            if implementation.decline(problem)
            else [n for n in names if implementation.accepts(problem, n)]
        )
        refused += [f"{call['op']} on {call['backend']}: {name}" for name in names if name not in taken]
    assert not refused


def stored(pattern):
    paths = sorted(STORED.glob(f"release-*/{pattern}"))
    names = [f"{path.relative_to(STORED).parts[0]}-{path.stem}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=names)


@stored("*.pt2")
def test_an_exported_program_loads_and_runs(path):
    program = torch.export.load(path)
    ours = [node for node in program.graph.nodes if getattr(node.target, "namespace", "") == "fused_vendor"]
    for case in torch.load(path.with_name("cases.pt"))[path.stem]:
        output, fused = probes.run(program.module(), [case["input"]])
        torch.testing.assert_close(output, case["output"], **ACROSS_CPUS)
        assert len(fused) >= len(ours) >= 4


@stored("weights.pt")
def test_saved_weights_of_every_scheme_load_and_multiply(path):
    weights, cases = torch.load(path), torch.load(path.with_name("cases.pt"))["weights"]
    assert [*weights] == ["tensor", "row", "group", "block"]
    for scheme, weight in weights.items():
        case = cases[scheme]
        assert type(weight) is fv.Quantized and weight.scheme == scheme
        torch.testing.assert_close(weight.dequantize()[::16], case["values"], rtol=0, atol=0)
        torch.testing.assert_close(fv.linear(case["input"], weight), case["output"], **ACROSS_CPUS)


def case_of_model(path):
    case = torch.load(path.parents[1] / "cases.pt")["models"][path.stem]
    version = case.get("transformers")
    if version and pytest.importorskip("transformers").__version__.split(".")[:2] != version.split(".")[:2]:
        pytest.skip(f"transformers does not promise to load what its version {version} pickled")
    return case


def load_with_only_the_models_classes_allowed(path):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert not [name for name in names if name.startswith("fused_vendor")]
    with torch.serialization.safe_globals([(probes.public(name), name) for name in names]):
        return torch.load(path, weights_only=True)


@stored("models/*.pt")
@pytest.mark.usefixtures("as_on_a_hopper")
def test_a_pickled_model_loads_runs_fused_and_is_restored(path):
    case = case_of_model(path)
    model = torch.load(path, weights_only=False)
    output, fused = probes.run(model, [case["input"]])
    torch.testing.assert_close(output, case["output"], **ACROSS_CPUS)
    assert fused
    if path.stem == "excluded":
        assert fused == case["ops"]

    fv.restore(model)
    for cls in map(type, model.modules()):
        assert cls is probes.public(f"{cls.__module__}.{cls.__name__}")
    if (expected := case.get("restored", case["output"])) is not None:  # some FP8 layers need a GPU
        output, fused = probes.run(model, [case["input"]])
        torch.testing.assert_close(output, expected, **ACROSS_CPUS)
        assert not fused


@stored("models/*.pt")
@pytest.mark.usefixtures("as_on_a_hopper")
def test_a_pickled_model_loads_with_weights_only(path):
    case = case_of_model(path)
    output, fused = probes.run(load_with_only_the_models_classes_allowed(path), [case["input"]])
    torch.testing.assert_close(output, case["output"], **ACROSS_CPUS)
    assert fused


def test_a_superset_map_is_replaced_by_one_with_the_same_fields(tmp_path):
    def fields(path):
        content = json.loads(path.read_text())
        records = [*content["nodes"], *content["edges"]]
        return {(each["kind"], name) for each in records for name in (*each, *each["properties"])}

    path = Path(shutil.copy(STORED / "superset-map-v1.json", tmp_path / "superset_map.json"))
    old, results = fields(path), STORED / "benchmark-v1.json"
    export.check_folder(tmp_path)
    export.write(graph.build({results: result_file.load(results)}, {"a.py": {"linear": ["a"]}}), tmp_path)
    assert old <= fields(path)
