"""Imports run one way, also those inside functions."""

import ast
import graphlib
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY

ORDERS = {
    "stn": "_base backends functional geometry nn models data tasks _checkpoints registration "
    "training cli",
    "stn.training": "_config _loop _start prepare watch _run _commands",
}


def name_of(path):
    return ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")


def imported_by(node):
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            place = REPOSITORY / Path(*node.module.split("."), alias.name)
            is_module = place.is_dir() or place.with_suffix(".py").exists()
            yield f"{node.module}.{alias.name}" if is_module else node.module
    for child in ast.iter_child_nodes(node):
        yield from imported_by(child)


@pytest.fixture(scope="module")
def imports():
    return {
        name_of(path): {
            m for m in imported_by(ast.parse(path.read_bytes())) if m.startswith("stn.")
        }
        for path in (REPOSITORY / "stn").rglob("*.py")
    }


def between_parts(imports, package):
    def part(module):
        return module.removeprefix(f"{package}.").partition(".")[0]

    return {
        (part(user), part(used))
        for user, modules in imports.items()
        for used in modules
        if user.startswith(f"{package}.")
        and used.startswith(f"{package}.")
        and part(user) != part(used)
    }


@pytest.mark.parametrize("package", ORDERS)
def test_a_package_imports_only_those_before_it(imports, package):
    order = [*ORDERS[package].split(), "__main__"]
    pairs = between_parts(imports, package)
    assert pairs and [(a, b) for a, b in pairs if order.index(a) < order.index(b)] == []


def test_the_parts_of_no_package_form_a_circle(imports):
    for package in imports:
        sorter = graphlib.TopologicalSorter()
        for user, used in between_parts(imports, package):
            sorter.add(user, used)
        sorter.prepare()  # raises, with the circle
