"""Programs and commands written against release 756e4aa still work."""

import ast
import json
import runpy

import pytest

from tests.release.interface import commands, public_names
from tests.support import DATA

PROGRAM = DATA / "release" / "program.py"
RELEASED = json.loads((DATA / "release" / "interface.json").read_text())


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(part, id=part.__name__, marks=[pytest.mark.sim] * (part.__name__ == "use_simulator"))
        for part in runpy.run_path(str(PROGRAM))["PARTS"]
    ],
)
def test_the_program_runs(part):
    part()


def test_the_program_uses_each_name_with_each_argument():
    nodes = list(ast.walk(ast.parse(PROGRAM.read_text())))
    used = {ast.unparse(node): set() for node in nodes if isinstance(node, ast.Attribute)}
    for call in nodes:
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
            used[ast.unparse(call.func)] |= {keyword.arg for keyword in call.keywords}
    for name, parameters in RELEASED["names"].items():
        # Counter's one argument has no keyword.
        assert used[name] >= parameters.keys() - {"iterable"}, name


def test_each_argument_keeps_its_place_and_no_new_one_is_required():
    today = public_names()
    for name, parameters in RELEASED["names"].items():
        for parameter, was in parameters.items():
            assert was["place"] in (None, today[name][parameter]["place"]), (name, parameter)
        assert required(today[name]) <= required(parameters), name


def test_each_command_keeps_its_flags_and_their_values():
    today = commands()
    for command, flags in RELEASED["commands"].items():
        for flag, was in flags.items():
            now = today[command][flag]
            assert now["takes"] in (was["takes"], was["takes"].replace("one", "many")), (command, flag)
            assert not now["choices"] or set(now["choices"]) >= set(was["choices"]) > set(), (command, flag)
        assert required(today[command]) <= required(flags), command


def required(parameters):
    return {name for name, each in parameters.items() if each["required"]}
