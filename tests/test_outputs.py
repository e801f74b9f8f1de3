"""Tests of `Outputs` in situations that are hard to produce by running a command."""

import os
import shutil
import subprocess
import sys

import pytest

from stn import InputError
from stn._base.files import scratch_path
from stn._base.outputs import Outputs


def test_temporary_files_of_dead_processes_are_removed_but_not_those_of_live_ones(tmp_path):
    (finished := subprocess.Popen([sys.executable, "-c", ""])).wait()
    live = scratch_path(tmp_path)
    dead = live.with_name(live.name.replace(f"-{os.getpid()}-", f"-{finished.pid}-"))
    for folder in (live, dead):
        folder.mkdir()
        (folder / "warped.png").touch()
    with Outputs(overwrite=False).writing(tmp_path) as scratch:
        (scratch / "new.txt").touch()
    assert set(tmp_path.iterdir()) == {live, tmp_path / "new.txt"}


@pytest.mark.parametrize("failing_move", range(5))
def test_a_failure_while_replacing_restores_all_old_files(tmp_path, monkeypatch, failing_move):
    old = dict.fromkeys("abc", "old")
    for name, text in old.items():
        (tmp_path / name).write_text(text)
    move, moves = shutil.move, iter(range(99))

    def unreliable(*paths):
        if next(moves) == failing_move:
            raise PermissionError("not yours")
        move(*paths)

    monkeypatch.setattr(shutil, "move", unreliable)
    with pytest.raises(PermissionError), Outputs(True).writing(tmp_path, ["c"]) as scratch:
        for name in "ab":
            (scratch / name).write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == old


def test_another_users_file_in_a_sticky_folder_is_refused_first(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(InputError, match="belongs to another user"):
        Outputs(overwrite=True).check([tmp_path / "a"])


def test_a_link_to_an_input_counts_as_that_input(tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "link").symlink_to("input")
    with pytest.raises(InputError, match="is an input"):
        Outputs(True, [tmp_path / "link"]).check([tmp_path / "input"])
