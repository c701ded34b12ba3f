"""`python -m fused_vendor`. Each command is a module, most with `add_arguments` and `run`."""

import sys
from collections.abc import Sequence

from fused_vendor.build import BuildError
from fused_vendor.cli import benchmark, build, console, info, ops, tune
from fused_vendor.cli.parser import Parser
from fused_vendor.runtime.tuning.store import TuningFileError

COMMANDS = {"info": info, "ops": ops, "build": build, "tune": tune}


@console.command(BuildError, TuningFileError)
def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = Parser(prog="python -m fused_vendor")
    if argv[:1] == ["benchmark"]:
        return benchmark.main(argv[1:], f"{parser.prog} benchmark")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    commands.add_parser("benchmark", help=benchmark.__doc__)
    arguments = parser.parse_args(argv)
    COMMANDS[arguments.command].run(arguments)
    return 0
