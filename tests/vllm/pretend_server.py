"""Stands in for `vllm serve`: as much of its HTTP interface as the benchmark uses."""

import argparse
import importlib.metadata
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

METRICS = 'vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="100"} 1.0\n'


class Handler(BaseHTTPRequestHandler):
    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(METRICS * (self.path == "/metrics"))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.answer(json.dumps({"tokens": [1] * len(request["prompt"].split())}))
        count = request["max_tokens"]
        events = [*[{"choices": [{"text": " w1"}]}] * count, {"usage": {"completion_tokens": count}}]
        self.answer("".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    if plugins.names & {*os.environ["VLLM_PLUGINS"].split(",")}:
        print("[x] fused_vendor is warmed up: linear on native and triton, qkv_linear on native.", flush=True)
    ThreadingHTTPServer(("127.0.0.1", parser.parse_known_args()[0].port), Handler).serve_forever()
