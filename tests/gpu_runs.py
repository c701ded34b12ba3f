"""A pytest plugin that records which back ends of which ops passed all their parity tests on this machine."""

import json

import pytest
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

    def pytest_sessionfinish(self, exitstatus):
        if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            return  # an op's remaining tests might have failed
        runs = json.loads(coverage.RUNS_FILE.read_text())
        for (op, backend), has_passed in self.passed.items():
            hardware = "OpenCL" if backend == "opencl" else gpu_name()
            versions = runs.setdefault(hardware, {}).setdefault(op, {})
            versions.pop(backend, None)
            if has_passed:
                versions[backend] = coverage.version_of(op, backend)
        self.path.write_text(json.dumps(runs, indent=1, sort_keys=True) + "\n")
