"""A pytest plugin that records which back ends of which ops passed all their parity tests on this GPU."""

import json

import torch

from fused_vendor.tools import coverage


class RunRecorder:
    def __init__(self, path):
        self.path = path
        self.passed = {}

    def pytest_runtest_logreport(self, report):
        if pair := dict(report.user_properties).get("runs"):
            self.passed[tuple(pair)] = self.passed.get(tuple(pair), True) and report.passed

    def pytest_sessionfinish(self):
        ops = {}
        for op, backend in sorted(filter(self.passed.get, self.passed)):
            ops.setdefault(op, []).append(backend)
        properties = torch.cuda.get_device_properties()
        name = (
            properties.gcnArchName.split(":")[0]
            if torch.version.hip
            else f"sm_{properties.major}{properties.minor}"
        )
        runs = json.loads(coverage.RUNS_FILE.read_text()) | {name: ops}
        self.path.write_text(json.dumps(runs, indent=1) + "\n")
