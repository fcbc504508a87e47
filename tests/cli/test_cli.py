"""What the subcommands share: their list, and one-line errors."""

import types

import pytest

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.cli import main as cli


@pytest.fixture
def greet(monkeypatch):
    def run(args):
        if args.code < 0:
            raise UsageError("the code\nis negative")
        return args.code

    module = types.ModuleType("vendorfuse.cli.greet", "Say hello.")
    module.add_arguments, module.run = lambda parser: parser.add_argument("code", type=int), run
    monkeypatch.setattr(cli, "COMMANDS", (module,))


def test_a_listed_module_is_a_subcommand(greet):
    assert cli.main(["greet", "7"]) == 7


@pytest.mark.parametrize(
    ("argv", "cause"),
    [([], "COMMAND"), (["wave"], "wave"), (["greet", "x"], "invalid int"), (["greet", "-1"], "the code is negative")],
)
def test_an_error_is_one_line_and_exit_code_2(greet, argv, cause, capsys):
    assert cli.main(argv) == 2
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1 and cause in err
