"""How the commands without config groups split the value of a key into a list."""

import pytest

from stn._base.keys import Files, Keys, Names, Numbers


class ListKeys(Keys):
    command = "example"

    files: Files
    names: Names
    numbers: Numbers


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(key, text):
    return ListKeys.read([f"{key}={text}"])[key]


@pytest.mark.parametrize("key", ["files", "names"])
@pytest.mark.parametrize("text", ["a b,c", "[a b,c]", "[ 'a b', \"c\" ]", "a b, c,"])
def test_a_list_may_have_brackets_quotes_and_spaces(key, text):
    assert read(key, text) == ["a b", "c"]


@pytest.mark.parametrize(
    "entries",
    [
        ["[a.mat,1]"],
        ["[a.mat, 1]", "warp.nii.gz"],
        ["[a.mat,1]", "[b.mat,0]"],
        ["s[0-9]/t1.nii.gz", "t[0,2].png"],
        ["[ab]/frame[0-4]"],
        [f"frame{index}.png" for index in range(100)],  # This is too long to be a file's name.
    ],
)
def test_inverse_transforms_and_patterns_stay_whole(entries):
    assert read("files", ",".join(entries)) == entries
    assert read("files", f"[{','.join(entries)}]") == entries


def test_an_existing_path_with_a_comma_is_one_file(tmp_path):
    (tmp_path / "a,b").mkdir()
    assert read("files", "a,b") == ["a,b"]
    assert read("names", "a,b") == ["a", "b"]


def test_numbers_are_split_even_if_they_look_like_an_inverse_transform():
    assert read("numbers", "[0,1]") == [0, 1]
    assert read("names", "[]") == []
