"""Imports point down only, and importing the package is light."""

import ast
import importlib.util
import subprocess
import sys

import pytest
from real_parts import ROOT

import notebookflow as nf

PACKAGE = ROOT / "notebookflow"
LAYERS = [
    {"errors", "version", "secrecy"},
    {"events"},
    {"archive", "graph"},
    {"engine"},
    {"viz", "service", "connectors", "testing", "ai"},
    {"cluster"},
    {"__init__", "cli"},
    {"__main__"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}
HEAVY = {"pandas", "duckdb", "IPython", "ipywidgets", "graphviz", "pygraphviz", "starlette", "uvicorn"}


def parts_imported(source, package):
    """The parts of notebookflow that a module imports anywhere, inside functions and for typing too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "notebookflow":
                yield part if part in HEIGHT else "__init__"


def not_below(part, source, package):
    return {other for other in parts_imported(source, package) if other != part and HEIGHT[other] >= HEIGHT[part]}


def test_imports_point_down():
    faults = {}
    for file in PACKAGE.rglob("*.py"):
        path = file.relative_to(ROOT)
        part = path.parts[1].removesuffix(".py")
        assert part in HEIGHT, f"{path} belongs to no layer"
        if part != "__init__":
            faults[str(path)] = not_below(part, file.read_text(encoding="utf-8"), ".".join(path.parts[:-1]))
    assert faults
    assert {path: parts for path, parts in faults.items() if parts} == {}


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("from notebookflow.engine.flow import Flow", "engine"),
        ("from notebookflow import graph", "graph"),
        ("def late():\n    from ..viz import markup", "viz"),
        ("import notebookflow as nf", "__init__"),
        ("from notebookflow import Flow", "__init__"),
    ],
)
def test_the_check_sees_every_kind_of_import(source, fault):
    assert not_below("archive", source, "notebookflow.archive") == {fault}


def loaded_by(code, folder):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True, cwd=folder).split())


def test_a_plain_flow_loads_only_what_it_uses(tmp_path):
    code = f"""
from dataclasses import make_dataclass
from notebookflow import Flow, console, source
assert not sys.modules.keys() & {HEAVY}
Reading = make_dataclass("Reading", [("value", int)])
Flow("plain", source("readings", Reading, [{{"value": 7}}]) >> console("show", Reading)).run()
"""
    loaded = {name.removeprefix("notebookflow.") for name in loaded_by(code, tmp_path)}
    unused = {"archive.diffs", "archive.exports", "archive.tracing", "engine.recovery.continuing", "engine.windows"}
    assert "engine.runner" in loaded
    assert loaded & (unused | {"connectors", "service", "viz"}) == set()


def test_the_command_parses_its_arguments_without_pyarrow_or_pydantic(tmp_path):
    assert loaded_by("import notebookflow.cli.archives", tmp_path) & {"pyarrow", "pydantic", *HEAVY} == set()


def test_every_public_name_loads_from_where_type_checkers_find_it():
    imports = ast.walk(ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8")))
    homes = {alias.name: node.module for node in imports if isinstance(node, ast.ImportFrom) for alias in node.names}
    for name in nf.__all__:
        assert getattr(nf, name) is getattr(importlib.import_module(homes[name]), name)
