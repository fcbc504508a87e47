"""What users may rely on is listed in public.txt. A new name, option, flag or JSON field is one line there."""

import dataclasses
import inspect
import json
import re
from unittest import mock

import pytest
import torch

import vendorfuse
from tests.benchmark.test_trial import QUICKLY, SMALL, compiles  # noqa: F401
from tests.support.formulas import add_rms_norm
from tests.support.observe import ROOT
from vendorfuse.cli.main import Parser, main
from vendorfuse.compiler import options, patterns
from vendorfuse.lowering import targets

PINNED = (ROOT / "tests/project/public.txt").read_text().splitlines()
# The keys of these are data, or are for display.
OPEN = {"variant", "options", "constants", "versions", "profile", "time_ms", "speedup", "contenders"}


def signature(function):
    def default(parameter):
        return re.sub(r"<.*>", "...", str(parameter.replace(annotation=parameter.empty)))

    parameters = list(inspect.signature(function).parameters.values())
    first_keyword = next((i for i, p in enumerate(parameters) if p.kind is p.KEYWORD_ONLY), None)
    return f"({', '.join('*, ' * (i == first_keyword) + default(p) for i, p in enumerate(parameters))})"


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls._fields
    inherited = [field for base in cls.__bases__ for field in getattr(base, "__dataclass_fields__", ())]
    for name in dict.fromkeys([*(field for field in fields if field not in inherited), *vars(cls)]):
        if not name.startswith("_") and name != "fallen_back":  # the backend's own
            member = getattr(cls, name, None)
            yield name + signature(member) if inspect.isroutine(member) else name


def api(module=vendorfuse):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from api(value)
        elif inspect.isclass(value):
            yield from (f"{path}.{member}" for member in members(value))
        else:
            yield path + signature(value)
    if module is vendorfuse.ops:
        yield f"vendorfuse.ops.rms_norm_quant -> {', '.join(module.Quantized._fields)}"


def option():
    with pytest.raises(ValueError) as error:
        options.parse({"vendorfuse.": ""})
    for name in str(error.value).partition("valid options: ")[2].split(", "):
        default = getattr(options.Options(), name.removeprefix("vendorfuse."))
        yield f"{name}={default!r}"


def variable():
    """Those behind the options, and any that the source names."""
    with mock.patch("os.environ", mock.Mock(**{"get.return_value": ""})) as environment:
        options.parse(None)
    yield from (call.args[0] for call in environment.get.call_args_list)
    for path in (ROOT / "vendorfuse").rglob("*.py"):
        yield from re.findall(r"VENDORFUSE_[A-Z_]+", path.read_text())


def flag():
    with mock.patch.object(Parser, "parse_args", autospec=True, side_effect=KeyboardInterrupt) as parse:
        main([])
    for command, parser in parse.call_args.args[0]._actions[-1].choices.items():
        for action in parser._actions[1:]:  # after --help
            start = f"{command} {'/'.join(action.option_strings) or action.dest}"
            yield start + (f"={action.default}" if action.default else "")
            yield from (f"{start} {choice}" for choice in action.choices or ())


def fields(data, path=""):
    if isinstance(data, list):
        yield from (field for item in data for field in fields(item, path + "[]"))
        yield from [path + "[]"] * (not data)
    elif isinstance(data, dict):
        is_open = path.rpartition(".")[2] in OPEN
        if is_open and not any(isinstance(value, dict) for value in data.values()):
            yield path + ".*"
            return
        for key, value in data.items():
            yield from fields(value, f"{path}.{'*' if is_open else key}".lstrip("."))
    else:
        yield f"{path}={data}" if path == "schema_version" else path


def report():
    def fn(x, w):
        y, _ = add_rms_norm(x, x.cumsum(0), w)
        torch._dynamo.graph_break()
        return (y * torch.sigmoid(1.5 * y)).double() @ y.double().T

    return fields(vendorfuse.explain(fn, "sm90")(torch.ones(4, 64), torch.ones(64)).to_dict())


def assert_pinned(kind, found):
    found = {f"{kind} {line}" for line in found}
    pinned = {line for line in PINNED if line.startswith(f"{kind} ")}
    changes = [*(f"+ {line}" for line in sorted(found - pinned)), *(f"- {line}" for line in sorted(pinned - found))]
    assert not changes, "\n".join(["if this is meant, change tests/project/public.txt:", *changes])


@pytest.mark.parametrize("listing", [api, option, variable, flag, report])
def test_nothing_has_changed(listing):
    assert_pinned(listing.__name__, listing())


def test_patterns_and_targets():
    assert_pinned("pattern", patterns.names())
    with pytest.raises(ValueError) as error:
        targets.named("?")
    assert_pinned("target", str(error.value).rpartition(": ")[2].split(", "))


def test_the_json_of_check(capsys):
    assert main(["check", "--only", "(p=2, dim=1)", "--json"]) == 0
    found = fields(json.loads(capsys.readouterr().out))
    assert_pinned("check", set(found) - {"cuda", "hip", "maca"})  # by the build of torch


@pytest.mark.usefixtures("compiles")
def test_the_json_of_bench(capsys):
    assert main(["bench", SMALL, "--json", "--profile", *QUICKLY]) == 0
    assert_pinned("bench", fields(json.loads(capsys.readouterr().out)))
