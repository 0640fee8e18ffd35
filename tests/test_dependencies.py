"""What the package needs of others is stated: packages in pyproject.toml, torch's insides in compat.py."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.glob("launcher/**/*.py")
}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def names_of(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def imported_packages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    for_users = [line for extra, lines in EXTRAS.items() if extra != "dev" for line in lines]
    declared, providers = names_of([*PROJECT["dependencies"], *for_users]), packages_distributions()
    assert not {
        f"{path}: {package}"
        for path, tree in TREES.items()
        for package in set(imported_packages(tree)) - {"launcher", *sys.stdlib_module_names}
        if not declared & names_of(providers.get(package, [package]))
    }


def test_every_declared_package_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = names_of(line for line in lines if not line.startswith("#"))
    declared = names_of(line for lines in [PROJECT["dependencies"], *EXTRAS.values()] for line in lines)
    assert declared - pinned == {PROJECT["name"]}


# Names with an underscore that are not torch's, in files that import torch.
NOT_TORCH = {"_exit", "_current_frames", "_fields", "_asdict", "_replace", "_experts_implementation"}
NOT_TORCH |= {"_apply_gate", "_from_config", "_flash_attn_fwd", "_flash_attn_bwd"}
NOT_TORCH |= {"_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_keys_to_ignore_on_load_unexpected"}
NOT_TORCH |= {"_tensor"}  # torchao's


def names_taken_from_others(node):
    """Of attributes, operators and torch's modules, also where a string names them."""
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
            return []
        case ast.Attribute(attr=name):
            return [name]
        case ast.Call(func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
            return [name]
        case ast.Import() | ast.ImportFrom() if "torch" in imported_packages(node):
            return re.findall(r"\w+", ast.unparse(node))
    return []


def private_names(tree):
    names = {name for node in ast.walk(tree) for name in names_taken_from_others(node)}
    return {name for name in names - NOT_TORCH if re.match("_(?!_)", name)}


def test_the_private_parts_of_torch_are_used_in_one_file():
    found = {path: private_names(tree) for path, tree in TREES.items() if "torch" in imported_packages(tree)}
    assert {"_foreach_mul_", "_pytree"} <= found.pop("launcher/common/compat.py")
    assert not {path: names for path, names in found.items() if names}
