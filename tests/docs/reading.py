"""What can be checked of an example without running it: that all of ours which it names exists."""

import ast
import inspect
import pkgutil
import re
import shlex

import typer

import fp4gemm
from fp4gemm.cli import app
from tests.docs.pages import ROOT, commands_in

_CHECKOUT_PATH = r"(benchmarks|examples|scripts|tests)/[\w/.]*"


def check_python(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fp4gemm"):
            for alias in node.names:
                pkgutil.resolve_name(f"{node.module}.{alias.name}")
        elif isinstance(node, ast.Attribute):
            _ours(node)
        elif isinstance(node, ast.Call) and (function := _ours(node.func)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind_partial(*node.args, **keywords)


def _ours(node):
    name = ast.unparse(node)
    return eval(name, {"fp4gemm": fp4gemm}) if re.fullmatch(r"fp4gemm(\.\w+)+", name) else None


def check_shell(script):
    for command in commands_in(script):
        for part in re.split(r"&&|\|", command.splitlines()[0]):
            words = words_of(part)[1]
            if words[:1] == ["fp4gemm"]:
                subcommand, arguments = find_subcommand(words[1:])
                subcommand.make_context("fp4gemm", arguments)
            check_checkout_names(words)


def words_of(command):
    """The variables that are set in front of a command, and its words."""
    words, variables = shlex.split(command, comments=True), {}
    while words and (assignment := re.fullmatch(r"([A-Z_0-9]+)=(.*)", words[0])):
        variables[assignment[1]] = assignment[2]
        words = words[1:]
    return variables, words


def find_subcommand(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and words and re.fullmatch(r"[a-z]+", words[0]):
        assert words[0] in command.commands, f"fp4gemm has no command {words[0]!r}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def check_checkout_names(words):
    """Files, modules and make targets."""
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(_CHECKOUT_PATH, word):
            assert (ROOT / word).exists(), f"there is no {word}"
        elif before == "-m" and re.match(r"(fp4gemm|benchmarks|scripts|tests)\.", word):
            assert (ROOT / f"{word.replace('.', '/')}.py").exists(), f"there is no module {word}"
        elif before == "make":
            assert re.search(rf"^{word}:", (ROOT / "Makefile").read_text(), re.M), (
                f"there is no target {word}"
            )


def check_inline(code):
    """Prose may leave out a command's arguments, so only its names are checked."""
    words = code.split()
    check_checkout_names(words)
    if words[:1] == ["fp4gemm"]:
        command, arguments = find_subcommand(words[1:])
        known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
        unknown = {word for word in arguments if word.startswith("--")} - known
        assert not unknown, f"`{code}` has no option {unknown}"
