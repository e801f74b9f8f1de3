"""Tests of the commands `stn register` and `stn apply`."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from stn.cli import main
from tests.pages import run_walk_through
from tests.registration import scenes
from tests.registration.scenes import assert_alike, itk_points, itk_resampled, itk_transform

PAIR = ["fixed=fixed.nii.gz", "moving=moving.nii.gz"]
LABELS = ["fixed_labels=fixed_labels.nii.gz", "moving_labels=moving_labels.nii.gz"]
POINTS = np.array([[-3.25, 4.5, 1.0], [7.0, -0.125, -6.5]])


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registered")
    scenes.pair(folder, "volume")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["register", *PAIR, *LABELS, "output_dir=out"]) == 0
    return folder


@pytest.fixture
def in_results_folder(registered, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(registered, tmp_path / "copy"))


def values(path):
    return np.asarray(nibabel.load(path).dataobj)


def rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def error_of(capsys, *arguments):
    assert main(arguments) == 1
    return capsys.readouterr().err


def test_the_results_and_their_summary(in_results_folder):
    summary = json.loads(Path("out/summary.json").read_text())
    theirs = itk_transform("out/forward.nii.gz")
    assert_alike(
        values("out/warped.nii.gz"), itk_resampled("moving.nii.gz", "fixed.nii.gz", theirs)
    )
    fixed, moving = values("fixed_labels.nii.gz"), values("moving_labels.nii.gz")
    shared = sorted(set(fixed.ravel()) & set(moving.ravel()) - {0})
    for when, transform in (("before", sitk.Transform()), ("after", theirs)):
        found = itk_resampled("moving_labels.nii.gz", "fixed.nii.gz", transform, labels=True)
        overlap = sitk.LabelOverlapMeasuresImageFilter()
        overlap.Execute(sitk.GetImageFromArray(fixed), sitk.GetImageFromArray(found))
        expected = np.mean([overlap.GetDiceCoefficient(int(label)) for label in shared])
        assert summary["dice"][when] == pytest.approx(expected, abs=0.003)
    assert summary["dice"]["after"] > summary["dice"]["before"] + 0.1
    assert (summary["status"], summary["jacobian"]["folded"]) == ("aligned", 0)
    assert (
        0.5 < summary["jacobian"]["min"] <= summary["jacobian"]["max"] < 2
    )  # The truth is near 1.
    with Image.open("out/before_after.png") as figure:
        assert figure.width > 1000


def test_a_missing_nibabel_is_named_before_any_work(in_results_folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert main(["register", "fixed=a.png", "moving=b.png", "output_dir=new"]) == 1
    assert "pip install nibabel" in capsys.readouterr().err


def test_the_walkthrough_in_the_manual_runs(in_results_folder):
    shutil.rmtree("out")
    run_walk_through("registration.md")
    assert (values("labels_on_fixed.nii.gz") == values("fixed_labels.nii.gz")).mean() > 0.9


def test_apply_works_in_both_directions(in_results_folder, capsys):
    back = ["input=fixed_labels.nii.gz", "output=back.nii", "inverse=true"]
    assert main(["apply", "alignment=out", *back]) == 1
    assert "add labels=true" in capsys.readouterr().err
    for source in (["alignment=out"], ["alignment=[out/forward.nii.gz]", PAIR[1]]):
        assert main(["apply", *source, *back, "labels=true", "overwrite=true"]) == 0
        assert set(values("back.nii").ravel()) <= set(values("fixed_labels.nii.gz").ravel())
        assert (values("back.nii") == values("moving_labels.nii.gz")).mean() > 0.9
    assert main(["apply", "alignment=out", "input=moving.nii.gz", "output=new/a.nii.gz"]) == 0
    assert_alike(values("new/a.nii.gz"), values("out/warped.nii.gz"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "signs"),
    [
        ("x,y,z\n-3.25,4.5,1\n7,-0.125,-6.5\n", 1),
        ("-3.25 4.5 1\n7  -0.125 -6.5", 1),
        ("\ufeffLandmarks;;\r\n\r\nZ (mm);X;y_mm\r\n1;-3,25;4,5\r\n;;\r\n-6,5;7;-0,125\r\n", 1),
        ("# by hand\nlabel\tr\ta\ts\n#1\t\u22123.25\t4.5\t1\n# note\nb\t7\t-0.125\t-6.5\n", 1),
        ('label,l,p,s\n"a, b",3.25,-4.5,1\nc,-7,0.125,-6.5\n', (-1, -1, 1)),
    ],
    ids=["plain", "bare", "spreadsheet", "tabs", "slicer"],
)
def test_apply_reads_points_in_various_csv_dialects(in_results_folder, text, signs):
    Path("a.csv").write_bytes(text.encode())
    assert main(["apply", "alignment=out", "input=a.csv", "output=b.csv", "inverse=true"]) == 0
    assert main(["apply", "alignment=out", "input=b.csv", "output=c.csv"]) == 0
    moved = itk_points(itk_transform("out/forward.nii.gz"), POINTS)
    for name, expected in (("b.csv", moved), ("c.csv", POINTS)):
        heading, *body = rows(name)
        letters = [cell[0].lower() if cell != "label" else "" for cell in heading]
        columns = [next(at for at, c in enumerate(letters) if c and c in axis) for axis in AXES]
        assert np.allclose(np.array(body)[:, columns].astype(float) * signs, expected, atol=0.01)


AXES = ("xrl", "yap", "zs")


def test_points_keep_their_other_columns_and_bad_ones_are_named(in_results_folder, capsys):
    command = ["apply", "alignment=out", "input=a.csv", "output=b.csv", "overwrite=true"]
    Path("a.csv").write_text("name,x,y,z,t\n=1+1,1,2,3,-0.50\n007,,2,3,\n")
    assert main([*command, "lps=true"]) == 0
    _, first, second = rows("b.csv")
    assert (first[::4], second) == (["'=1+1", "-0.50"], ["007", "", "", "", ""])
    moved = itk_transform("out/forward.nii.gz").TransformPoint(list(map(float, first[1:4])))
    assert np.allclose(moved, (1, 2, 3), atol=0.01)
    for text, message in [
        ("x,y\n1,2\n", "named x, y, z"),
        ("x,y,z\n1,2,three\n", "line 2: 'three'"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2: 6 cells"),
        ("x;y;z\n1,234;2;3\n", "decimals or thousands"),
        ("x,X,y,z\n1,2,3,4\n", "more than one column"),
        ("x,y,z\n", "no points"),
        ("# CoordinateSystem = LPS\n# columns = id,x,y,z\na,1,2,3\n", "add lps=true"),
    ]:
        Path("a.csv").write_text(text)
        assert message in error_of(capsys, *command)


RIGID = ["register", PAIR[0], "transform=rigid"]


def test_an_output_that_exists_is_refused_before_any_work(in_results_folder, capsys):
    apply = ["apply", "alignment=out", "input=absent.nii.gz", "output=fixed.nii.gz"]
    assert "fixed.nii.gz exists; add overwrite=true" in error_of(capsys, *apply)
    assert "add overwrite=true" in error_of(capsys, *RIGID, "moving=absent.nii", "output_dir=out")


def test_an_input_is_never_replaced(in_results_folder, capsys):
    apply = ["apply", "alignment=out", "input=moving.nii.gz", "overwrite=true"]
    again = [*RIGID, "output_dir=out", "overwrite=true"]
    for arguments in (
        [*apply, "output=out/../moving.nii.gz"],
        [*apply, "output=out/forward.nii.gz"],
        [*again, "moving=out/warped.nii.gz"],
        [*again, PAIR[1], "start=out"],
    ):
        assert "is an input" in error_of(capsys, *arguments)


def test_registering_again_replaces_its_results_and_keeps_other_files(in_results_folder):
    Path("out/warped_labels.nii.gz").unlink()
    labels = ["input=moving_labels.nii.gz", "output=out/warped_labels.nii.gz", "labels=true"]
    assert main(["apply", "alignment=out", *labels]) == 0
    applied = Path("out/warped_labels.nii.gz").read_bytes()
    assert main([*RIGID, PAIR[1], "output_dir=out", "overwrite=true"]) == 0
    assert Path("out/warped_labels.nii.gz").read_bytes() == applied
    assert sorted(os.listdir("out")) == [
        *("alignment.json", "before_after.png", "forward.mat", "summary.json"),
        *("uncertainty.nii.gz", "warped.nii.gz", "warped_labels.nii.gz"),
    ]


def test_a_second_user_can_write_in_a_shared_folder(in_results_folder):
    """The second user may write to the folder, but not to the files in it."""
    for path in Path("out").iterdir():
        path.chmod(0o444)
    before = {path: path.stat() for path in Path("out").iterdir()}
    assert main(["apply", "alignment=out", "input=moving.nii.gz", "output=out/new.nii"]) == 0
    assert all(path.stat().st_mtime_ns == old.st_mtime_ns for path, old in before.items())
    assert set(Path("out").iterdir()) == {*before, Path("out/new.nii")}
    with open("out/summary.json") as old:  # The file must be replaced, not modified in place.
        assert main([*RIGID, PAIR[1], "output_dir=out", "overwrite=true"]) == 0
        assert json.load(old)["transform"] == "deformable"
    assert json.loads(Path("out/summary.json").read_text())["transform"] == "rigid"


def test_sigterm_while_writing_leaves_the_old_results_and_nothing_else(
    in_results_folder, monkeypatch
):
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr(
        "stn.registration._overlay.draw_overlay", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit, match="143"):
        main([*RIGID, PAIR[1], "output_dir=out", "overwrite=true"])
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_a_failed_registration_exits_with_1_and_still_writes_its_figure(in_results_folder, capsys):
    for name, noise in zip("ab", np.random.RandomState(0).rand(2, 48, 48, 3), strict=True):
        Image.fromarray((255 * noise).astype("u1")).save(f"{name}.png")
    pair = "fixed=a.png", "moving=b.png", "output_dir=noise", "transform=rigid"
    assert "probably failed" in error_of(capsys, "register", *pair)
    assert json.loads(Path("noise/summary.json").read_text())["status"] == "failed"
    assert {"before_after.png", "warped.png"} < {path.name for path in Path("noise").iterdir()}


def test_keys_are_checked_and_listed(in_results_folder, capsys):
    from stn.cli._keys import AlignKeys, ApplyKeys, RegisterKeys

    command_line = ["register", *PAIR, "output_dir=new"]
    for arguments, message in [
        (command_line[:2], "needs moving= and output_dir="),
        ([*command_line, "smothness=2"], "did you mean 'smoothness'"),
        ([*command_line, "smoothness=0"], "greater than 0"),
        ([*command_line, "transform=syn"], "'deformable'"),
        ([*command_line, "--rigid"], "key=value"),
        ([*command_line, "device=abacus"], "device=abacus"),
        ([*command_line, LABELS[0]], "needs moving_labels"),
        ([*command_line, "moving_labels=moving.nii.gz"], "whole numbers"),
        (["apply", "alignment=out", "input=moving.nii.gz", "output=a.png"], "use .nii"),
    ]:
        assert message in error_of(capsys, *arguments)
    for command, keys in (("register", RegisterKeys), ("align", AlignKeys), ("apply", ApplyKeys)):
        assert main([command, "--help"]) == 0
        text = capsys.readouterr().out
        assert text.startswith(f"example: stn {command} ")
        assert len(text.splitlines()) <= 24
        assert all(f"{key}=" in text for key in keys.model_fields)


@pytest.mark.slow
def test_the_commands_import_neither_lightning_nor_hydra(in_results_folder):
    code = (
        "import sys; from stn.cli import main, _register;"
        "assert main('apply alignment=out input=moving.nii.gz output=a.nii'.split()) == 0;"
        "assert not {'lightning', 'hydra', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_projective_result_with_landmark_files_is_saved_and_applied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    true = np.array([[0.95, 0.1, 2], [-0.05, 1, 3], [1e-3, -2e-3, 1]])

    def project(points):
        mapped = points @ true[:, :2].T + true[:, 2]
        return mapped[..., :2] / mapped[..., 2:]

    pixels = np.moveaxis(np.indices((64, 72)), 0, -1)[..., ::-1]
    marks = np.array([[20.0, 20], [50, 22], [48, 44], [22, 40]])
    for name, move in (("fixed", project), ("moving", lambda points: points)):
        Image.fromarray((scenes.anatomy(move(pixels) - 34) / 3).astype("u1")).save(f"{name}.png")
    np.savetxt("fixed.csv", marks, header="x y")
    np.savetxt("moving.csv", project(marks), delimiter=",", header="x,y", comments="")
    keys = ["fixed=fixed.png", "moving=moving.png"]
    keys += ["fixed_points=fixed.csv", "moving_points=moving.csv", "transform=projective"]
    assert main(["register", *keys, "output_dir=out"]) == 0
    assert len(list(Path("out").glob("uncertainty.*"))) == 1

    assert main(["apply", "alignment=out", "input=moving.csv", "output=back.csv"]) == 0
    assert np.abs(np.loadtxt("back.csv", delimiter=",", skiprows=1) - marks).max() < 0.3
    theirs = itk_resampled("moving.png", "fixed.png", itk_transform("out/forward.nii.gz")).T
    assert_alike(np.array(Image.open("out/warped.png"))[8:-8, 8:-8], theirs[8:-8, 8:-8], 1)
    assert main(["register", *keys[:2], "start=out", "transform=rigid", "output_dir=again"]) != 0
