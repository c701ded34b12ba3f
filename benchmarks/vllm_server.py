"""`vllm serve` on the loopback interface, with dummy weights, and `vllm bench serve` against it."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

import fused_vendor
from fused_vendor.integrations import vllm as plugin
from fused_vendor.runtime import torch_ops

from . import vllm_engine
from .remote import PATIENCE, Failed, tail_of
from .vllm_cases import OURS, OUTPUT_TOKENS, PROMPT_TOKENS, SPREAD

HOST = "127.0.0.1"
COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSED_VENDOR_CACHE_DIR")
# A name of its own, so that it serves whether or not the package is installed.
_ENTRY_POINT = "race_plugin"


def save_tokenizer(folder: Path, words: int) -> None:
    """Each token is a word, so that a text has as many tokens as it was made from."""
    vocabulary = {f"w{number}": number for number in range(words)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def environment_of(side: str, scratch: Path) -> dict[str, str]:
    package = scratch / "race-1.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: race\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\n{_ENTRY_POINT} = {plugin.__name__}:register\n"
    )
    places = [os.environ.get("PYTHONPATH"), scratch, Path(fused_vendor.__file__).parents[1]]
    return vllm_engine.ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, places))),
        "VLLM_PLUGINS": _ENTRY_POINT * (side == OURS),
    }


def flags_of(options: Mapping[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in options.items()
    ]


def ran_by(log: str) -> set[tuple[str, str]]:
    """The ops and back ends that the plugin's last line names. It leaves out a private op's underscore."""
    lines = re.findall(r"fused_vendor is warmed up: (.*)\.", log)
    parts = [each.split(" on ") for line in lines for each in line.split(", ") if " on " in each]
    return {
        (op if op in torch_ops.DEFINED else f"_{op}", backend)
        for op, backends in parts
        for backend in re.split(r" and |\+", backends)
    }


class Server:
    def __init__(
        self,
        folder: Path,
        options: Mapping[str, Any],
        environment: Mapping[str, str],
        log: Path,
        cores: Sequence[int] = (),
    ) -> None:
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log, self._began, self.seconds = log, time.monotonic(), 0.0
        flags = flags_of({"host": HOST, "port": self.port, "load_format": "dummy", **options})
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*COMMAND, str(folder), *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | dict(environment),
                start_new_session=True,
            )
        if cores:
            os.sched_setaffinity(self._process.pid, cores)

    def _get(self, path: str) -> str | None:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=1)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
            except (OSError, http.client.HTTPException):
                return None

    def is_up(self) -> bool:
        """The first time that it is, `seconds` becomes its start-up time."""
        waited = time.monotonic() - self._began
        if self._process.poll() is not None or (not self.seconds and waited > PATIENCE):
            raise Failed(f"its server failed or hung. Its output ends:\n{tail_of(self.log)}")
        if not self.seconds and self._get("/health") is not None:
            self.seconds = time.monotonic() - self._began
        return bool(self.seconds)

    def cache_tokens(self) -> int:
        line = re.search(r"^vllm:cache_config_info\{(.*)", self._get("/metrics") or "", re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="(\d+)"', line[1] if line else ""))
        if not labels.keys() >= {"num_gpu_blocks", "block_size"}:
            raise Failed("its server's metrics do not give the size of its cache")
        return int(labels["num_gpu_blocks"]) * int(labels["block_size"])

    def close(self) -> None:
        """Its engine is another process of its group, whose memory the next server needs."""
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        psutil.wait_procs(family, timeout=10)


class Client:
    """One process makes every run, since importing vLLM takes longer than a run does."""

    def __init__(self, folder: Path) -> None:
        os.environ.update(vllm_engine.ENVIRONMENT, no_proxy=HOST, NO_PROXY=HOST)
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        self._folder, self._main, self._parser = folder, serve.main, FlexibleArgumentParser()
        serve.add_cli_args(self._parser)

    def bench(self, port: int, clients: int, requests: int) -> dict[str, Any]:
        options = {
            "host": HOST,
            "port": port,
            "model": str(self._folder),
            "dataset_name": "random",
            "random_input_len": PROMPT_TOKENS,
            "random_output_len": OUTPUT_TOKENS,
            "random_range_ratio": SPREAD,
            "seed": clients,  # the same prompts for each side, and none that its prefix cache has seen
            "temperature": 0,
            "max_concurrency": clients,
            "num_prompts": requests,
            "num_warmups": min(clients, 16),
            "percentile_metrics": "ttft,tpot,e2el",
            "metric_percentiles": 99,
        }
        found = self._main(self._parser.parse_args([*flags_of(options), "--ignore-eos", "--disable-tqdm"]))
        if found["completed"] != requests:
            return {"failed": f"{requests - found['completed']} of its {requests} requests failed"}
        names = {"p50_us": "median_e2el", "p99_us": "p99_e2el"}
        names |= {"first_token_p99_us": "p99_ttft", "next_token_p99_us": "p99_tpot"}
        times = {ours: round(1e3 * float(found[f"{theirs}_ms"]), 1) for ours, theirs in names.items()}
        return times | {"samples": requests, "tokens_per_s": round(found["output_throughput"], 1)}
