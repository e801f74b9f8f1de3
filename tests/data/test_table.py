import unicodedata

import pytest

from stn import InputError
from stn.data.sources.table import list_samples
from stn.data.spec import DataSpec, Request
from stn.tasks._labels import labels_to_indices
from tests.images import opened

EXPECTED = [("img/a b.png", "café"), ("img/é.jpg", "3")]


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "img").mkdir()
    for name, _ in EXPECTED:
        (tmp_path / name).touch()

    def listed(text, encoding="utf-8", path=None, label=None, declared=None):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        spec = DataSpec(path_column=path, label_column=label, encoding=declared)
        samples = list_samples(tmp_path / "list.csv", Request(spec))
        labels, names = labels_to_indices(samples, None)
        paths = [path.removeprefix(f"{tmp_path}/") for path in samples.store.paths]
        return [(path, names[label]) for path, label in zip(paths, labels, strict=True)]

    return listed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_separators_and_line_ends(listed, encoding, separator, newline):
    text = newline.join(separator.join(row) for row in [("path", "label"), *EXPECTED])
    declared = encoding if encoding in ("utf-16-le", "cp1252") else None
    assert listed(text, encoding, declared=declared) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "img/a b.png,café\nimg/é.jpg,3",
        "sep=;\nPhotos, 2024;;\n;;\n File Name ; CLASS ;\nimg/a b.png;café;\n;;\nimg/é.jpg;3,00;",
        ',label,path,notes\n0,café,"img/a b.png","one, two\nthree"\n1,3.0,img/é.jpg,',
        'path, label\nimg\\é.jpg, 3\n"IMG\\A B.PNG", "café"\nimg/é.jpg, 3\n# the end',
        unicodedata.normalize("NFD", "image,species\nimg/a b.png,café\nimg/é.jpg,3"),
        "path,label\nimg/a b.png,café\0\nimg/é.jpg,3.000000000000000000e+00",
    ],
    ids=["no heading", "title", "other columns", "typed by hand", "decomposed", "exported"],
)
def test_common_spreadsheet_variations_are_read(listed, text):
    assert listed(text) == EXPECTED


def test_other_headings_can_be_named(listed):
    text = "Foto,Art,Ort\nimg/a b.png,café,x\nimg/é.jpg,3,y"
    assert listed(text, path="foto", label="Art") == EXPECTED


def test_the_apostrophe_that_guards_a_formula_is_dropped(listed):
    assert listed("path,label,confidence\nimg/é.jpg,'=a,0.5") == [("img/é.jpg", "=a")]


def test_a_split_column_is_used(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,Split\na.png,x,Training\nb.png,x,valid\n")
    splits = list_samples(tmp_path / "list.csv", Request(DataSpec())).splits
    assert {split: rows.tolist() for split, rows in splits.items()} == {"train": [0], "val": [1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "an empty file"),
        ("path,label\n", "lists no images"),
        ("path,label\na.png,x\nb.png,\n", "line 3: the label is empty"),
        ("path,label\na.png,x\nb.png,#N/A\n", "line 3: the label '#N/A' marks a missing value"),
        ("path,label\na.png,1\nb.png,NaN\n", "line 3: the label 'NaN' marks a missing value"),
        ("path,label\na.png,x,y\n", "line 2: more cells"),
        ("path,label\na.png,x\na.png,y\n", "line 3: a.png has another label .* line 2"),
        ("path,label,split\na.png,x,tset\n", "did you mean 'test'"),
        ("path,breed,age\na.png,x,1\n", "label_column .* breed, age"),
        ("path,label,Label\na.png,x,y\n", "label_column .* label, Label"),
        ("PK\x03\x04", "workbook"),
    ],
)
def test_ambiguous_or_invalid_tables_are_refused(listed, text, message):
    with pytest.raises(InputError, match=message):
        listed(text)


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        ("gbk", "京"),
        ("shift_jis", "東京"),
        ("euc_kr", "서울"),
        ("cp1251", "кот"),
        ("cp1250", "żółw"),
    ],
)
def test_a_code_page_is_never_guessed(listed, encoding, label):
    text = f"path,label\na.png,x\nb.png,{label}\n"
    with pytest.raises(InputError, match=r"line 3 is not utf-8.* data\.encoding"):
        listed(text, encoding)
    assert listed(text, encoding, declared=encoding)[1][1] == label
    assert listed(text, "utf-16", declared=encoding)[1][1] == label


def test_quotes_in_a_cell_are_kept_or_reported(listed):
    with pytest.raises(InputError, match="line 2: a quote opens"):
        listed('path\tlabel\na.png\t"Yes," he said\n')
    assert listed('path\tlabel\na.png\t"""Yes,"" he said"\n') == [("a.png", '"Yes," he said')]
    assert listed('path\tlabel\na.png\the said "yes"\n') == [("a.png", 'he said "yes"')]


@pytest.mark.parametrize(
    ("heading", "preferred", "chosen"),
    [
        ("text,category", ["text"], "text"),
        ("label,text", ["text"], "text"),
        ("text,category", [], "category"),
        ("class id,class name", [], "class name"),
        ("class,category", [], None),
        ("text,transcription", ["text", "transcription"], None),
    ],
)
def test_the_tasks_own_heading_wins_and_a_tie_is_refused(tmp_path, heading, preferred, chosen):
    (file := tmp_path / "list.csv").write_text(f"path,{heading}\na.png,x,y")
    request = Request(DataSpec(), label_headings=preferred)
    if chosen:
        assert list_samples(file, request).columns == [chosen]
    else:
        with pytest.raises(InputError, match=r"set data\.label_column"):
            list_samples(file, request)


@pytest.mark.parametrize(("variant", "other"), [("Robin", "robin"), ("07", "7")])
def test_labels_that_differ_only_in_spelling_are_not_guessed(tmp_path, variant, other):
    rows = [f"{i}.png,{label}" for i, label in enumerate([variant, other, other, "a", "A"])]
    (file := tmp_path / "list.csv").write_text("\n".join(rows))
    samples = list_samples(file, Request(DataSpec()))
    with pytest.raises(InputError, match=rf": {other}/{variant}; set task\.spellings"):
        labels_to_indices(samples, None)
    assert len(labels_to_indices(samples, "keep")[1]) == 4
    labels, names = labels_to_indices(samples, "merge")
    assert [names[label] for label in labels] == [other] * 3 + ["a", "A"]


@pytest.mark.parametrize("head", [b"a.png" + bytes(95), b"\x89HDF\r\n\x1a\n" + bytes(8), b"a,b"])
def test_a_huge_file_is_refused_unread(tmp_path, head):
    with open(tmp_path / "set.tar", "wb") as file:
        file.write(head + b"1")
        file.truncate(2**33)
    with pytest.raises(InputError, match=r"set\.tar is not text, or is over the limit"):
        opened(tmp_path / "set.tar")
