"""`python -m fused_vendor`. Each command is a module with `add_arguments` and `run`."""

from collections.abc import Sequence

from fused_vendor.build import BuildError
from fused_vendor.cli import build, console, info, ops, tune
from fused_vendor.cli.parser import Parser
from fused_vendor.runtime.tuning.store import TuningFileError

COMMANDS = {"info": info, "ops": ops, "build": build, "tune": tune}


@console.command(BuildError, TuningFileError)
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m fused_vendor")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    COMMANDS[arguments.command].run(arguments)
