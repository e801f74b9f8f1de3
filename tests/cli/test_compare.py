"""Tests of `stn compare`, on run folders whose results are written by hand."""

import html
import json
import random
import re
import shutil
import string
import subprocess

import pytest

from stn.cli import main
from stn.training import compose
from stn.training._config.resolve import resolve
from stn.training._config.stored import to_yaml
from tests.runs import rows

HISTORY = "step,train_loss,val_accuracy,my/score\n10,2.0,0.5,-1.5\n20,1.0,0.6,-2.5\n30,0.5,0.4,9\n"


@pytest.fixture(scope="module")
def configs():
    return {name: compose([f"model={name}"]) for name in ("cnn", "st_cnn")}


@pytest.fixture
def add_run(configs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count = iter(range(100))
    # The figure takes most of the command's time, and test_sweeps.py checks it.
    monkeypatch.setattr("stn.cli._compare.draw", lambda *_: None)

    def add(model="st_cnn", seed=0, results=(), options=(), **changes):
        config = resolve(configs[model]).as_config() | {"seed": seed}
        config["model"] |= dict(options)
        for key, value in changes.items():
            config[key] = config[key] | value if isinstance(value, dict) else value
        summary = {"seed": seed, "train_steps": 30, "best_step": 20, "headline": "accuracy"}
        summary |= {"test_accuracy": 0.5, "train_seconds": 2.0, "parameters": 12345}
        folder = tmp_path / "sweep" / str(next(count))
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        (folder / "summary.json").write_text(json.dumps(summary | dict(results)))
        (folder / "metrics.csv").write_text(HISTORY)

    return add


def compare(name, *keys):
    form = {"compare.md": "markdown", "compare.tex": "latex"}[name]
    assert main(["compare", "sweep", "output_dir=out", f"format={form}", *keys]) == 0
    with open(f"out/{name}", encoding="utf-8") as file:
        return file.read()


def cells_of(markdown):
    """Return the headings and rows of a Markdown table, with their escapes left in."""
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines[:1] + lines[2:]]


def test_rows_keep_the_order_of_the_jobs(add_run):
    rates = [number / 100 for number in random.Random(0).sample(range(1, 99), 12)]
    for rate in rates:
        add_run(optimizer={"lr": rate})
    headings, *table = cells_of(compare("compare.md"))
    assert headings[0] == "Learning rate"
    assert [float(row[0]) for row in table] == rates


def test_the_table_shows_every_difference_with_seeds_time_and_parameters(add_run):
    add_run("cnn", 0, {"test_accuracy": 0.5, "train_seconds": 1.0}, options={"widths": [8]})
    add_run("cnn", 1, {"test_accuracy": 0.7, "train_seconds": 3.0}, options={"widths": [8]})
    add_run(options={"start": 0.7})
    add_run(options={"start": 0.7, "bounds": 0.1})
    text = compare("compare.md")
    results = ["Seeds", "Test accuracy (%)", "Validation accuracy (%)"]
    assert cells_of(text) == [
        ["Model", "Widths", "Bounds", *results, "Training time (s)", "Parameters"],
        ["cnn", r"\[8\]", "-", "2", "60.00 ± 14.14", "60.00 ± 0.00", "2.0 ± 1.4", "12,345"],
        [r"st\_cnn", r"\[16,32,64\]", "-", "1", "50.00", "60.00", "2.0", "12,345"],
        [r"st\_cnn", r"\[16,32,64\]", "0.1", "1", "50.00", "60.00", "2.0", "12,345"],
    ]
    assert "With model=st\\_cnn: start=0.7\n" in text
    assert [row["model.transform"] for row in rows("out/compare.csv")] == ["", "affine", "affine"]


def test_any_logged_metric_is_read_at_the_tested_step(add_run, capsys):
    add_run(seed=0, results={"test_loss": 0.25})
    add_run(seed=1, results={"test_loss": None})
    headings, row = cells_of(compare("compare.md", "metric=train_loss,my/score,loss"))
    assert headings[2:5] == ["Train loss", "My/score", "Test loss"]
    assert row[2:5] == ["1.000 ± 0.000", "-2.500 ± 0.000", "0.2500 (n=1)"]
    assert main(["compare", "sweep", "metric=train_los"]) == 1
    assert "did you mean 'train_loss'" in capsys.readouterr().err


def test_a_setting_for_speed_gets_rows_only_if_seeds_would_repeat(add_run):
    add_run(seed=0)
    add_run(seed=1, compile=True)
    assert [row[1] for row in cells_of(compare("compare.md"))] == ["Seeds", "2"]
    add_run(seed=0, compile=True)
    table = cells_of(compare("compare.md", "overwrite=true"))
    assert [row[:2] for row in table] == [["Compile", "Seeds"], ["false", "1"], ["true", "2"]]


def awkward_texts():
    draw = random.Random(0)
    texts = ["".join(draw.choices(string.punctuation + "ab1", k=8)) for _ in range(12)]
    return [*texts, "[1]", "*a*", "a--b", r"\input{x}", "50% $a_b$ & #1", "<b>|</b>", "=1+1"]


def test_markdown_keeps_text_as_text(add_run):
    for text in (*awkward_texts(), "two\nlines"):
        add_run(options={"mode": text})
    cells = [row[0] for row in cells_of(compare("compare.md"))[1:]]
    assert not any(re.search(r"[`*_\[\]|<>~$]", re.sub(r"\\.", "", cell)) for cell in cells)
    shown = [html.unescape(re.sub(r"\\(.)", r"\1", cell)) for cell in cells]
    assert shown == [*awkward_texts(), r"two\nlines"]
    assert rows("out/compare.csv")[-2]["model.mode"] == "'=1+1"


def test_latex_keeps_text_as_text(add_run):
    add_run(options={"mode": "[a_b] 50% \\x{y}", "start": "two\nlines"})
    add_run(options={"mode": "-1 & $a--b$", "start": "two\nlines"})
    add_run("cnn")
    lines = compare("compare.tex").splitlines()
    assert lines[1:3] == [r"% With model=st_cnn: start=two\nlines", r"\begin{tabular}{llrrrrr}"]
    assert r"& {[}a\_b] 50\% \textbackslash{}x\{y\} " in lines[6]
    assert r"& $-$1 \& \$a-{}-b\$ " in lines[7]


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler"
)
def test_latex_typesets_the_users_text(add_run, tmp_path):
    for text in awkward_texts():
        add_run(options={"mode": text})
    compare("compare.tex")
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=40cm"
    (tmp_path / "a.tex").write_text(preamble + r"\begin{document}\input{out/compare}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True)
    printed = subprocess.check_output(["pdftotext", "-layout", "a.pdf", "-"], text=True)
    assert all(text in printed for text in ("[1]", "*a*", "a--b", r"\input{x}", "<b>|</b>", "50%"))
