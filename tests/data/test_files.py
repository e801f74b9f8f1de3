import csv

import pytest

from stn._base.files import atomic_write, write_table


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyError), atomic_write(path) as scratch:
        assert scratch.parent == tmp_path
        scratch.write_text("half")
        raise KeyError
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path):
    with pytest.raises(OSError, match=r"cannot write .*gone/file"):
        write_table(tmp_path / "gone/file", [["a"]])


def test_only_text_that_reads_as_a_formula_is_guarded(tmp_path):
    write_table(tmp_path / "t.csv", [["=1", "+a", "-a", "@a", "\ta", " =1", "a=1", "", -1]])
    with open(tmp_path / "t.csv", newline="") as file:
        assert next(csv.reader(file)) == [
            "'=1",
            "'+a",
            "'-a",
            "'@a",
            "'\ta",
            "' =1",
            "a=1",
            "",
            "-1",
        ]
