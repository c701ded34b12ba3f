"""A pytest plugin that records which back ends of which ops passed all their parity tests on this machine."""

import json

import torch

from fused_vendor.tools import coverage


def gpu_name():
    properties = torch.cuda.get_device_properties()
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return f"sm_{properties.major}{properties.minor}"


class RunRecorder:
    def __init__(self, path):
        self.path = path
        self.passed = {}

    def pytest_runtest_logreport(self, report):
        if pair := dict(report.user_properties).get("runs"):
            self.passed[tuple(pair)] = self.passed.get(tuple(pair), True) and report.passed

    def pytest_sessionfinish(self):
        found = {}
        for op, backend in sorted(filter(self.passed.get, self.passed)):
            hardware = "OpenCL" if backend == "opencl" else gpu_name()
            found.setdefault(hardware, {}).setdefault(op, []).append(backend)
        runs = json.loads(coverage.RUNS_FILE.read_text()) | found
        self.path.write_text(json.dumps(runs, indent=1) + "\n")
