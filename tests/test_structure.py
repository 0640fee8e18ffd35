"""The rules of docs/architecture.md, and the links of the docs."""

import ast
import re

import pytest

from tests.support import ROOT

# Each may import those before it.
LAYERS = [
    *("version", "system", "common", "storage", "config", "kernels", "parallel", "data", "modeling"),
    *(
        "checkpoint",
        "tracking",
        "generation",
        "exporting",
        "eval",
        "batching",
        "rollouts",
        "objectives",
        "optim",
    ),
    *("train", "planner", "verify", "api", "launch", "sweep", "cli"),
    *("__main__", "__init__"),
]
KNOW_HYDRA = ("config/hydra/", "sweep/proposals.py", "sweep/slurm.py")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = {
    path.relative_to(ROOT / "launcher").as_posix(): ast.parse(path.read_text())
    for path in sorted(ROOT.glob("launcher/**/*.py"))
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def faults(is_wrong):
    """`is_wrong` gets a file's path in the package, and the parts of a name that it imports."""
    return [
        f"{path}: {name}"
        for path, tree in SOURCES.items()
        for name in imports(tree)
        if is_wrong(path, name.split("."))
    ]


def is_private(name):
    return any(part.startswith("_") for part in name)


def test_imports_point_one_way():
    def points_up(path, name):
        own = re.split("[/.]", path)[0]
        return name[0] == "launcher" and LAYERS.index(name[1]) > LAYERS.index(own)

    assert not faults(points_up)


def test_few_files_know_hydra():
    assert not faults(
        lambda path, name: name[0] in ("hydra", "omegaconf") and not path.startswith(KNOW_HYDRA)
    )


def test_private_parts_of_hydra_are_in_one_file():
    others = [path for path in SOURCES if path.startswith(KNOW_HYDRA) and path != "config/hydra/compat.py"]
    assert not faults(lambda path, name: path in others and is_private(name))
    for path in others:
        nodes = list(ast.walk(SOURCES[path]))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        used = {node.attr for node in attributes if re.fullmatch(r"_\w*[^_]", node.attr)}
        assert used <= own, path


def test_the_config_and_the_run_directory_need_no_torch():
    assert not faults(lambda path, name: name[0] == "torch" and path.startswith(("config/", "storage/")))


def test_private_torch_imports_are_in_one_file():
    assert not faults(
        lambda path, name: name[0] == "torch" and is_private(name) and path != "common/compat.py"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def anchors(page):
    """As GitHub makes them from the headings."""
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", text)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert not [
        (file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))
    ]
