"""Describes the public names and the commands of whichever fp4gemm is imported, as JSON holds them."""

import enum
import inspect
import typing

import typer

import fp4gemm
import fp4gemm.nn
import fp4gemm.sim
from fp4gemm.cli import app


def parameters(function):
    """Each parameter's place, or None if it is keyword-only, and whether a caller must give it."""
    return {
        name: {
            "place": None if parameter.kind == parameter.KEYWORD_ONLY else place,
            "required": parameter.default is parameter.empty,
        }
        for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def public_names():
    found = {}
    for module in fp4gemm, fp4gemm.nn, fp4gemm.sim:
        for name in module.__all__:
            value = getattr(module, name)
            has_signature = callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
            found[f"{module.__name__}.{name}"] = parameters(value) if has_signature else {}
    return found


def choices_of(hint):
    if isinstance(hint, enum.EnumType):
        return [member.value for member in hint]
    return [choice for part in typing.get_args(hint) for choice in choices_of(part)]


def commands(command=None, name="fp4gemm"):
    """For each command, its flags and its arguments by place, with the values that each allows."""
    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    found = {name: {}}
    for each in command.params:
        keys = [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
        choices = choices_of(typing.get_type_hints(command.callback)[each.name])
        takes = (
            "nothing"
            if getattr(each, "is_flag", False)
            else "many"
            if each.multiple or each.nargs < 0
            else "one"
        )
        found[name] |= {key: {"required": each.required, "takes": takes, "choices": choices} for key in keys}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found
