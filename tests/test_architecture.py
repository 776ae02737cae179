"""The rules of docs/architecture.md."""

import ast
import functools
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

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
TOOL_LAYERS = [{"harness"}, {"estimate"}, {"bench", "tune", "leaderboard"}, {"report", "profile"}]
# Public names that are imported on first use, by a module's `__getattr__`.
LAZY_NAMES = {("nn", "__init__"): "integrations"}
ROUTES = [
    pytest.param(arch, route, id=f"{arch}-{route.form}-{route.name}-{route.op}")
    for arch in NATIVE_BACKENDS
    for backend in backends_for(arch)
    for route in backend.routes
]


def imports_in(source):
    """Every module of the package that some code names: in an import, late or not, or in a string."""
    tree = ast.parse(source)
    parts = "|".join(set().union(*LAYERS))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1:] for name in names if name[0] == "fp4gemm")
        elif isinstance(node, ast.Call) and re.search("import_module$|__import__$", ast.unparse(node.func)):
            if isinstance(node.args[0], ast.Constant):
                candidates = [node.args[0].value]
            else:  # A computed name can be any module that the file spells out.
                candidates = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant)]
            found = (re.fullmatch(rf"(?:fp4gemm)?\.?((?:{parts})(\.\w+)+)", str(name)) for name in candidates)
            yield from (match[1].split(".") for match in found if match)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "fp4gemm":
            yield {"estimate": ["tools", "estimate"]}.get(node.attr, [node.attr])


@functools.cache
def all_imports():
    return [
        (path.relative_to(PACKAGE).with_suffix("").parts, imported)
        for path in PACKAGE.rglob("*.py")
        for imported in imports_in(path.read_bytes())
    ]


def against_the_order(layers, edges):
    """The imports, each as (part, part, file), that do not go to an earlier layer."""
    layer_of = {part: layer for layer, parts in enumerate(layers) for part in parts}
    return [(by, to, file) for by, to, file in edges if by != to and layer_of[to] >= layer_of[by]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f():\n    from fp4gemm.cli import app", ["cli", "app"]),
        ("importlib.import_module('fp4gemm.integrations.peft').adapt()", ["integrations", "peft"]),
        ("__import__('fp4gemm.tools.bench')", ["tools", "bench"]),
        ("name = 'tools.tune'\nimport_module(f'fp4gemm.{name}')", ["tools", "tune"]),
        ("fp4gemm.estimate(problem)", ["tools", "estimate"]),
    ],
)
def test_every_way_to_import_is_seen(source, expected):
    assert list(imports_in(source)) == [expected]


def test_imports_go_one_way():
    def part(imported):  # The public names, such as fp4gemm.linear, lie just above ops.
        return imported[0] if imported and imported[0] in set().union(*LAYERS) - {"__init__"} else "ops"

    edges = [(by[0], part(to), by) for by, to in all_imports() if LAZY_NAMES.get(by) != part(to)]
    assert not against_the_order(LAYERS, edges)


def test_the_tools_keep_their_order():
    edges = [(by[1], to[1], by) for by, to in all_imports() if by[0] == "tools" and to[:1] == ["tools"]]
    assert edges and not against_the_order(TOOL_LAYERS, edges)


def test_routing_and_ops_know_no_back_end_by_name():
    reached = {to[1] for by, to in all_imports() if by[0] in ("routing", "ops") and to[:1] == ["backends"]}
    assert reached == {"route", "registry"}


def test_no_back_end_imports_anothers_code():
    folders = {path.parent.name for path in PACKAGE.glob("backends/*/routes.py")}
    layers = [{"route"}, {"common"}, folders, {"registry"}]
    edges = [(by[1], to[1], by) for by, to in all_imports() if by[0] == "backends" and to[:1] == ["backends"]]
    assert edges and not against_the_order(layers, edges)


def test_importing_the_package_and_calling_it_load_no_tooling():
    program = (
        "import sys, torch, fp4gemm; x = torch.ones(1, 32, dtype=torch.bfloat16); "
        "fp4gemm.linear(x, fp4gemm.quantize(x)); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    parts = {name.split(".")[1] for name in loaded.stdout.split() if name.startswith("fp4gemm.")}
    assert "ops" in parts and parts.isdisjoint({"tools", "sim", "cli", "integrations"})


def test_the_wheel_holds_what_runs_and_no_fitting_data():
    files = {file.distribution_path for file in WheelBuilder(str(PACKAGE.parent)).recurse_included_files()}
    data = {name for name in files if Path(name).suffix not in (".py", ".cu", ".cuh", ".hip", ".h", ".c")}
    held_out = "fp4gemm/integrations/transformers/converting/held_out.txt"
    assert data == {"fp4gemm/routes.yaml", "fp4gemm/sim/clock/fitted.json", held_out}
    assert {Path(name).parts[0] for name in files} == {"fp4gemm"} and "fp4gemm/hip/quantize.hip" in files
    assert {"fp4gemm/sim/loops.c", "fp4gemm/sim/include/hip/hip_runtime.h"} <= files
    assert not [path for path in PACKAGE.rglob("*.py") if "scipy" in path.read_text()]  # which the fits use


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
