"""Follow docs/research.md with tiny trainings, in a folder outside the checkout."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

from stn.cli import main
from tests.runs import QUIET, rows
from tests.support.paths import REPOSITORY

PAGE = (REPOSITORY / "docs/research.md").read_text(encoding="utf-8")
FILE = re.compile(r"(?s)Save\s(?:it|this|this\sscript)\sas\s`(.*?)`.*?```\w+\n(.*?)```")


@pytest.mark.slow
def test_the_page_leads_from_a_transform_to_a_table_and_a_figure(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as the page's PYTHONPATH does
    request.addfinalizer(lambda: sys.modules.pop("my_parts", None))
    for name, content in FILE.findall(PAGE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    commands = "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE)).replace("\\\n", "")
    for line in re.findall(r"(?m)^stn (.*)", commands):
        tiny = [*QUIET, "data.limit=70", "trainer.max_epochs=1"] if line.startswith("train") else []
        assert main([*shlex.split(line), *tiny]) == 0, line
    runpy.run_path("figure.py")

    table = rows("paper/compare.csv")
    transforms = ["", "similarity", "affine", "my_parts.Stretch"]
    assert [(row["model.transform"], row["seeds"]) for row in table] == [
        (name, "3") for name in transforms
    ]
    counts = [float(row["parameters_mean"]) for row in table]
    assert max(counts) / min(counts) < 1.01
    assert all(f"{count:,.0f}" in PAGE for count in counts)
    assert r"my\_parts.Stretch" in (tmp_path / "paper/compare.tex").read_text(encoding="utf-8")
    assert (tmp_path / "paper/figure.pdf").read_bytes().startswith(b"%PDF")
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd="paper", check=True)
