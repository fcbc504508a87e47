"""See what the vendorfuse backend does to a model."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.cli import bench, check, dump

# A module's name is the subcommand's, and its docstring the help. `run(args)` returns the exit code.
COMMANDS: tuple[ModuleType, ...] = (dump, bench, check)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="vendorfuse", description=__doc__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="after an error, show where it arose")
    args = argparse.Namespace(traceback=False)
    try:
        args = parser.parse_args(argv)
        return args.run(args)
    except UsageError as error:
        if args.traceback:
            traceback.print_exc()
        print("vendorfuse: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
