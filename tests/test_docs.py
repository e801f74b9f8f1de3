"""Runs the Python examples of the README and of every page under docs/.

A page's examples run in order, in one namespace and an empty folder. One that can't run here,
because it needs a GPU or a finished run, follows a line `<!-- not run: the reason -->` and is
only compiled.
"""

import re
import sys
import types

import pytest
import torch

from stn.data import sample_digits
from tests.support.paths import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"(?P<skip><!-- not run: .*? -->\s*)?^(?P<indent> *)```py(?:thon)?\n(?P<code>(?s:.*?))^ *```",
    re.MULTILINE,
)
LINK = re.compile(r"\]\((?!\w+:|#)([^)#\s]+)")


def pages(pattern):
    found = [page for page in PAGES if pattern.search(page.read_text(encoding="utf-8"))]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages(EXAMPLE)
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    # A real module, so that an example's classes can be pickled and traced.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for match in EXAMPLE.finditer(text):
        source = re.sub(rf"(?m)^{match['indent']}", "", match["code"])
        # Blank lines in front make a traceback show the page's own line numbers.
        code = compile("\n" * text.count("\n", 0, match.start("code")) + source, page, "exec")
        if not match["skip"]:
            exec(code, vars(module))


@pages(LINK)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def test_the_sample_digits_are_mnists_first():
    (images, labels), (_, others) = sample_digits(), sample_digits("test")
    assert images.shape == (10_000, 1, 28, 28) and images.aminmax() == (0, 1)
    assert labels[:5].tolist() == [5, 0, 4, 1, 9] and others[:5].tolist() == [7, 2, 1, 0, 4]
