"""Run the Python examples in the README and in every page under docs/.

The examples of a page run in order, in one namespace and in an empty folder. If an example can't
run in a test (because it needs a GPU or a finished run), put `<!-- not run: the reason -->` on the
line before it. Such an example is compiled but not run.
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
    # The examples run in a real module, so that their classes can be pickled and traced.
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


def test_the_sample_digits_are_the_first_digits_of_mnist():
    (images, labels), (_, test_labels) = sample_digits(), sample_digits("test")
    assert images.shape == (10_000, 1, 28, 28) and images.aminmax() == (0, 1)
    assert labels[:5].tolist() == [5, 0, 4, 1, 9] and test_labels[:5].tolist() == [7, 2, 1, 0, 4]
