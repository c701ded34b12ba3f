"""A pytest plugin that writes down each result as it comes, so that a run that is stopped still tells."""


class ResultLog:
    """One line for each test: its seconds, its outcome and its name. A failure's report follows, indented."""

    def __init__(self, path):
        self.file = path.open("w", buffering=1)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            print(f"{report.duration:7.2f} {report.outcome} {report.nodeid}", file=self.file)
        if report.failed:
            print(
                *[f"        | {line}" for line in report.longreprtext.splitlines()], sep="\n", file=self.file
            )

    def pytest_unconfigure(self):
        self.file.close()
