"""CSV files as competitions publish them: bare ids, separate image folders and stray quotes."""

import pytest
from PIL import Image

from stn import InputError
from tests.images import drawing, labels_of, opened


@pytest.fixture
def table(tmp_path):
    (tmp_path / "train").mkdir()
    for i in range(6):
        Image.fromarray(drawing(i % 2, i)).save(
            tmp_path / "train" / f"id.{i}.{('png', 'JPG')[i % 2]}"
        )

    def table(heading, row, **settings):
        (tmp_path / "list.csv").write_text("\n".join([heading, *map(row, range(6))]))
        return opened(tmp_path / "list.csv", **settings)

    return table


@pytest.mark.parametrize("heading", ["id,breed", "Dogs\n\nImage ID;Breed", "image\tlabel"])
@pytest.mark.parametrize("explicit", [False, True])
def test_ids_without_a_suffix_in_another_folder(tmp_path, table, heading, explicit):
    mark, folder = (
        next(c for c in ",;\t" if c in heading),
        str(tmp_path / "train") if explicit else None,
    )
    labels, names = labels_of(
        table(heading, lambda i: f"id.{i}{mark}{'ab'[i % 2]}", image_dir=folder)
    )
    assert (labels.tolist(), names) == ([0, 1] * 3, ["a", "b"])


def test_ambiguous_ids_and_folders_are_named(tmp_path, table):
    Image.fromarray(drawing(0, 0)).save(tmp_path / "train/id.2.bmp")
    with pytest.raises(InputError, match=r"line 4: id.2 may be id.2.bmp, id.2.png"):
        table("id,breed", lambda i: f"id.{i},a")
    (tmp_path / "copy").symlink_to(tmp_path / "train")
    with pytest.raises(InputError, match=r"folders: copy, train; set data\.image_dir"):
        table("id,breed", lambda i: f"id.{i},a")


def name(i):
    return f"id.{i}.{('png', 'JPG')[i % 2]}"


def test_an_empty_first_heading_and_all_columns_as_targets(table):
    samples = (
        table(",0,1,2", lambda i: f"{name(i)},{i},2,3", target_columns=["all"]).parts[0].samples
    )
    assert samples.columns == ["0", "1", "2"] and samples.values[5] == ("5", "2", "3")


@pytest.mark.parametrize(
    "remarks", [{2: '"open'}, {2: '"open', 4: 'a 5" screen'}, {2: '"open', 3: '"x"'}]
)
def test_a_quote_left_open_is_named_with_its_line(table, remarks):
    with pytest.raises(InputError, match="line 4: a quote opens here"):
        table("path,label,remark", lambda i: f"{name(i)},a,{remarks.get(i, '')}")


def test_a_remark_may_have_several_lines(table):
    remark = '"first, second\nand more, as in a.png"'
    assert len(table("path,label,remark", lambda i: f"{name(i)},a,{remark}")) == 6


def test_a_table_prefers_the_image_folder_that_matches_its_name(tmp_path):
    for name, level in (("test", 50), ("training", 200)):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4), level).save(tmp_path / name / "a.png")
        (tmp_path / f"{name}_labels.csv").write_text("path,label\na.png,cat")
    for name, level in (("test", 50), ("training", 200)):
        read = opened(tmp_path / f"{name}_labels.csv")
        assert read.images.unique().tolist() == [level]
