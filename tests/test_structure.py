"""The rules of docs/architecture.md, and the links of the docs."""

import ast
import re

import pytest

from tests.support import ROOT

LAYERS = [
    {"errors"},
    {"messages"},
    {"config", "storage", "parallel"},
    {"checkpoint", "data", "modeling", "tracking"},
    {"inference"},
    {"train"},
    {"planner", "verify"},
    {"api"},
    {"launch"},
    {"sweep"},
    {"cli"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
SOURCES = sorted(ROOT.glob("launcher/*/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def faults(is_wrong):
    packages = {path: path.relative_to(ROOT).parts[1] for path in SOURCES}
    return [
        f"{path.name}: {name}"
        for path in SOURCES
        for name in imports(path)
        if is_wrong(path, packages[path], name.split("."))
    ]


def test_imports_point_one_way():
    assert not faults(lambda _, package, name: name[0] == "launcher" and HEIGHT[name[1]] > HEIGHT[package])


def test_only_the_command_line_knows_hydra_and_the_config_needs_no_torch():
    assert not faults(
        lambda _, package, name: (
            name[0] in ("hydra", "omegaconf") and package not in ("cli", "config", "sweep")
        )
    )
    assert not faults(lambda _, package, name: name[0] == "torch" and package == "config")


def test_private_torch_imports_are_in_one_file():
    def is_private(path, _, name):
        return name[0] == "torch" and any(part.startswith("_") for part in name) and path.name != "compat.py"

    assert not faults(is_private)


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
