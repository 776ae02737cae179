"""The rules of docs/architecture.md."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem, Rounding
from fp4gemm.backends.registry import NATIVE_BACKENDS, backends_for, named_target
from fp4gemm.precision import PRECISIONS, Precision

PACKAGE = Path(fp4gemm.__file__).parent
# A part imports only itself and the parts on earlier lines.
LAYERS = [
    {"files", "target", "activation", "sim"},
    {"format"},
    {"precision"},
    {"problem"},
    {"reference"},
    {"backends"},
    {"routing"},
    {"ops"},
    {"nn"},
    {"integrations", "tools"},
    {"cli"},
    {"__main__", "__init__"},
]
LAYER_OF = {part: layer for layer, parts in enumerate(LAYERS) for part in parts}
ROUTES = [
    pytest.param(arch, route, id=f"{arch}-{route.form}-{route.name}-{route.op}")
    for arch in NATIVE_BACKENDS
    for backend in backends_for(arch)
    for route in backend.routes
]


def imports_of(path):
    """Every module of the package that a file imports, late imports included, as its path's parts."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1:] for name in names if name[0] == "fp4gemm")


def all_imports():
    for path in PACKAGE.rglob("*.py"):
        for imported in imports_of(path):
            yield path.relative_to(PACKAGE).with_suffix("").parts, imported


def test_imports_go_one_way():
    wrong = []
    for importer, imported in all_imports():
        # The public names, such as fp4gemm.linear, lie just above ops.
        part = imported[0] if imported and imported[0] in LAYER_OF else "ops"
        offered_lazily = importer == ("nn", "__init__") and part == "integrations"
        if part != importer[0] and not offered_lazily and LAYER_OF[part] >= LAYER_OF[importer[0]]:
            wrong.append((importer, imported))
    assert not wrong


def test_routing_and_ops_know_no_back_end_by_name():
    reached = {to[1] for by, to in all_imports() if by[0] in ("routing", "ops") and to[:1] == ["backends"]}
    assert reached == {"route", "registry"}


def test_an_architecture_imports_no_other():
    folders = {path.parent.name for path in PACKAGE.glob("backends/*/routes.py")}
    crossings = {
        (by[1], to[1])
        for by, to in all_imports()
        if by[0] == "backends" and to[:1] == ["backends"] and by[1] != to[1] and {by[1], to[1]} <= folders
    }
    assert not crossings


def problem_for(arch, route):
    """One that the route takes."""
    sizes = LinearProblem(16, 256, 512) if route.op == "linear" else MoeProblem(16, 256, 512, 8, 2)
    layout = NATIVE_BACKENDS[arch].layout.name if route.form == "native" else "plain"
    problem = replace(
        sizes, precision=route.supports["precision"][0], layout=layout, rounding=Rounding(ties="away")
    )
    assert route.declines(problem, named_target(arch)) is None
    return problem


@pytest.fixture
def made_up_precision(monkeypatch):
    monkeypatch.setitem(PRECISIONS, "a2w4", Precision("a2w4", 2, lambda x, rounding: x.sign().float()))
    return "a2w4"


@pytest.mark.parametrize(("arch", "route"), ROUTES)
def test_a_route_declines_a_new_precision(arch, route, made_up_precision):
    problem = replace(problem_for(arch, route), precision=made_up_precision)
    assert "precision is 'a2w4'" in route.declines(problem, named_target(arch))


@pytest.mark.parametrize(("arch", "route"), ROUTES)
def test_a_route_declines_a_new_option_unless_it_has_its_default(arch, route):
    problem = problem_for(arch, route)

    @dataclass(frozen=True)
    class Extended(type(problem)):
        sparse: bool = False

    assert route.declines(Extended(**vars(problem)), named_target(arch)) is None
    assert "sparse is True" in route.declines(Extended(**vars(problem), sparse=True), named_target(arch))


def test_a_call_in_a_precision_that_no_route_claims_says_so(made_up_precision):
    x, w = torch.randn(2, 32).bfloat16(), fp4gemm.quantize(torch.randn(8, 32))
    with pytest.raises(ValueError, match=r"no route on cpu can run this call.*precision is 'a2w4'"):
        fp4gemm.linear(x, w, precision=made_up_precision)
