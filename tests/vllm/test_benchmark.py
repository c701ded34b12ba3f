"""Suite `vllm`, with stand-ins for its engines and servers. vLLM itself gets the real options."""

import collections
import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import publish, remote, result_file, run_all, vllm_cases, vllm_engine, vllm_race, vllm_server
from benchmarks.vllm_cases import CASES, GIB, MODELS
from fused_vendor.core.device import KNOWN_GPUS

PRETEND_SERVER = sys.executable, "-S", str(Path(__file__).with_name("pretend_server.py"))
ROW = {"p50_us": 2e6, "p99_us": 3e6, "tokens_per_s": 90.0}


class PretendLlm:
    """A step reads so many tokens of the prompts, and gives a token for each prompt that is read."""

    wrong_side = None

    def __init__(self, folder, side, **options):
        self.llm_engine, self.side, self.room = self, side, options["max_num_batched_tokens"]

    def enqueue(self, prompts, sampling, use_tqdm):
        self.left = [[len(each["prompt_token_ids"]), sampling["max_tokens"]] for each in prompts]

    def step(self):
        room = self.room - sum(not unread for unread, _ in self.left)
        for request in self.left:
            room, request[0] = max(0, room - request[0]), max(0, request[0] - room)
            request[1] -= not request[0]
        return [each for each in self.left if each[1] <= 0]

    def generate(self, prompts, sampling, use_tqdm):
        likeliest = range(100, 120) if self.side == self.wrong_side else range(20)
        return [mock.Mock(outputs=[mock.Mock(logprobs=[likeliest])]) for _ in prompts]

    def wait_for_completion(self, use_tqdm):
        self.left = []


class InThisProcess(remote.Remote):
    def __init__(self, log, environment, make, *given):
        log.touch()
        self.log, self.answers = log, collections.deque([None])
        self.owner = mock.Mock(bench=lambda *_: ROW) if make is vllm_server.Client else make(*given)

    def ask(self, method, *arguments):
        self.answers.append(getattr(self.owner, method)(*arguments))

    def answer(self):
        return self.answers.popleft()

    def close(self):
        self.owner = None


@pytest.fixture
def pretend_engines(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", mock.Mock(SamplingParams=dict, __spec__=True))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(vllm_engine, "start_engine", PretendLlm)


@pytest.fixture
def run(pretend_engines, monkeypatch, tmp_path):
    """Gives the command's exit status, and the cases that it saved."""
    monkeypatch.setattr(vllm_engine, "kernels_of", lambda run: run() or [(0, 80, "a kernel")])
    monkeypatch.setattr(vllm_engine.Engine, "ran", lambda self: {("_rms_qkv_linear_into_pages", "native")})
    monkeypatch.setattr(vllm_race, "Remote", InThisProcess)
    monkeypatch.setattr(vllm_race, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(vllm_server, "COMMAND", PRETEND_SERVER)
    monkeypatch.setattr(run_all, "parse_device", lambda name: KNOWN_GPUS["sm_90"])
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (78 * GIB, 80 * GIB))
    monkeypatch.setattr(publish, "RESULTS", tmp_path)

    def run(*flags):
        status = run_all.main(["--suite", "vllm", "--json", str(path := tmp_path / "vllm.json"), *flags])
        return status, {case["name"]: case for case in result_file.load(path)["cases"]}

    return run


def test_overlapping_kernels_count_once():
    fields = vllm_engine.busy_fields([(0, 10, "a"), (2, 5, "b"), (8, 12, "b"), (20, 22, "a")], 2)
    assert fields == {"gpu_us": 7, "launches": 2, "kernels_us": {"a": 6, "b": 1}}


def test_a_whole_batch_decodes_in_every_step_that_is_timed(pretend_engines):
    for case in [each for each in CASES if each.measure == "decode" and each.model == "llama-8b"]:
        engine = vllm_engine.Engine(None, "stock", vllm_engine.options_for([case], "bfloat16"))
        engine.begin(case)
        assert not any(unread for unread, _ in engine._llm.left), case
        assert sum(len(engine.round()) for _ in range(vllm_cases.ROUNDS)) == 40  # it raises if one ends


def test_every_case_fits_an_h100_and_engines_start_together():
    race = vllm_race.Race(0, 78 * GIB)
    assert not any(race.obstacle(case, torch.bfloat16) for case in CASES)
    jobs = [(case, torch.bfloat16) for case in CASES if case.is_profiled]
    assert {*race.plan(jobs)} == {*jobs} and len(race._waves) <= 4


def test_engines_and_servers_are_raced_saved_and_published(run):
    status, cases = run("--case", "*-int4-decode-16", "*-0.6b-prefill", "*-start-*", "*-serve-16")
    assert status == 0 and len(cases) == 5
    assert any("qkv" in file for file in cases["vllm-llama-8b-serve-16"]["sources"])
    rows = cases["vllm-llama-int4-decode-16"]["paths"]
    assert {(each["path"], each["samples"], each["gpu_us"]) for each in rows} == {
        (path, 40, 10) for path in ("stock vLLM", "stock vLLM, Marlin", "fused_vendor")
    }
    assert "1600 (**1.00×**)" in publish.TABLES["vllm-start"]()
    assert "90 (**1.00×**)" in publish.TABLES["vllm-serve"]()
    assert "0.01 (**1.00×**)" in publish.TABLES["vllm-steps"]()
    assert publish.TABLES["vllm-sweeps"]() == publish.NO_FIGURES


def test_a_side_that_is_wrong_or_fails_is_not_ranked(run, monkeypatch):
    monkeypatch.setattr(vllm_server, "ran_by", lambda log: set())
    monkeypatch.setattr(PretendLlm, "wrong_side", "plugin")
    status, cases = run("--case", "*-8b-batch-4")
    ((paths, wrong),) = [(len(each["paths"]), each["wrong"]) for each in cases.values()]
    assert (status, paths) == (1, 1) and "only 0%" in wrong["fused_vendor"]
    status, cases = run("--case", "*-serve-1")
    assert status == 1 and "none of our ops ran" in cases["vllm-llama-8b-serve-1"]["wrong"]["fused_vendor"]


def test_a_gain_is_over_the_best_of_stock():
    paths = [
        {"path": "a", "kind": "yardstick", "p50_us": 4e3, "gpu_us": 1e3},
        {"path": "b", "kind": "yardstick", "p50_us": 3e3, "gpu_us": 3e3},
        {"path": "c", "kind": "ours", "p50_us": 2e3, "gpu_us": 2e3},
    ]
    cells = publish.report.engine_cells({"op": "engine step", "paths": paths}, paths[2])
    assert cells == {"path": "c", "ms": "2.00 (**1.50×**)", "GPU ms": "2.00 (**0.50×**)"}


def test_the_suite_says_what_it_needs(capsys):
    with pytest.raises(SystemExit):
        run_all.main(["--suite", "vllm", "--device", "cpu"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.vllm
def test_a_remote_object_answers_and_its_failure_is_told(tmp_path):
    with contextlib.closing(remote.Remote(tmp_path / "log", {}, list, "ab")) as letters:
        assert (letters.answer(), letters.call("index", "b")) == (None, 1)
        with pytest.raises(remote.Failed, match="ValueError"):
            letters.call("index", "c")


@pytest.mark.vllm
@pytest.mark.parametrize("name", MODELS)
def test_vllm_accepts_each_model_and_its_options(engines, tmp_path, name):
    cases = [each for each in CASES if each.model == name and not each.needs_server]
    options = vllm_engine.options_for(cases, "bfloat16")
    sizes = options.pop("compilation_config")
    for side in MODELS[name].stock_sides:
        folder, given = MODELS[name].save(tmp_path), options | vllm_engine.options_of(side)
        config = engines.configure(folder, compilation=engines.TRACED | sizes, **given)
        assert bool(config.quant_config) == any(each in name for each in ("fp8", "int4", "gpt-oss"))


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["qwen3-30b-a3b-12-layers", "llama-fp8"])
def test_random_weights_are_the_same_on_both_sides(engines, tmp_path, name):
    small = engines.checkpoints.COMMON | {
        "num_hidden_layers": 1,
        "num_experts": 8,
        "moe_intermediate_size": 64,
    }
    model = replace(MODELS[name], described=MODELS[name].described | small)
    vllm_engine.register_loader()
    options = model.options | {"load_format": vllm_engine.LOAD_FORMAT, "compilation": engines.EAGER}
    stock, ours = [
        engines.Engine(model.save(tmp_path), flag=each, **options).log_probabilities()
        for each in (False, True)
    ]
    assert (ours - stock).square().mean().sqrt() < 0.05 and 0.5 < stock.std() < 2


@pytest.mark.vllm
def test_vllms_own_parser_and_client_take_our_flags(engines, tmp_path, monkeypatch):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr(vllm_server, "COMMAND", PRETEND_SERVER)
    vllm_server.save_tokenizer(MODELS["llama-8b"].save(tmp_path), 500)
    options = vllm_engine.options_of("plugin") | {"kv_cache_memory_bytes": 2**30}
    with mock.patch.dict("os.environ"):
        server = vllm_server.Server(tmp_path, options, {"VLLM_PLUGINS": ""}, tmp_path / "log")
        with contextlib.closing(server):
            given = make_arg_parser(FlexibleArgumentParser()).parse_args(server._process.args[3:])
            client = vllm_server.Client(tmp_path)
            while not server.is_up():
                pass
            row = client.bench(server.port, 2, 4)
    assert (given.host, given.kv_cache_memory_bytes) == ("127.0.0.1", 2**30)
    assert given.additional_config["fused_vendor"] is True
    assert json.dumps(row) and row["samples"] == 4 and row["tokens_per_s"] > 0
