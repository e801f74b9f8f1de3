"""Imports follow the order of the layers, even inside functions and for type annotations."""

import ast
import graphlib
from pathlib import Path

import pytest

from tests.support.paths import REPOSITORY

ORDERS = {
    "stn": "_base backends functional geometry nn models data tasks _checkpoints registration "
    "training _automation cli",
    "stn.training": "_config _loop callbacks prepare watch _run _commands",
}
# These only list public names, which may come from any layer. No module imports from them.
INDEXES = ("stn", "stn.training")


def name_of(path):
    return ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")


def imported_by(node):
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
        if name_of(path) not in INDEXES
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


def test_no_package_has_an_import_cycle_between_its_parts(imports):
    for package in imports:
        sorter = graphlib.TopologicalSorter()
        for user, used in between_parts(imports, package):
            sorter.add(user, used)
        sorter.prepare()  # This raises an error that lists the cycle, if there is one.


def test_modules_have_no_import_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()
    users = [user for user, modules in imports.items() if "stn.training" in modules]
    assert all(user.startswith("stn.cli.") for user in users)


def test_the_trainer_knows_nothing_of_backbones_or_of_auto(imports):
    trainer = [
        name for name in imports if name.startswith(("stn.training.", "stn.data.", "stn.tasks."))
    ]
    assert [name for name in trainer if "stn.models._backbone" in imports[name]] == []
    paths = [
        path
        for part in ("training", "data", "tasks")
        for path in (REPOSITORY / "stn" / part).rglob("*.py")
    ]
    assert [
        path.name for path in paths if "AUTO =" in path.read_text() or " AUTO" in path.read_text()
    ] == ["resolve.py"]
