"""Brings what an earlier release stored up to date, as it is opened. Nothing else knows of that.

| Format | Differs from the next in |
|---|---|
| 1 | Tasks had no options and no state, and the summary didn't name its primary metric. Deep gray |
|   | images were reduced to 8 bits, and EMNIST was not transposed |
| 2 | Splits ignored duplicates, and were recorded by each file's digest. Fewer inputs were |
|   | refused, and a CSV file's encoding and label column were guessed |
| 3 | Those ways of reading were flags in the checkpoint, and not settings. A rare class could be |
|   | missing from the test split. Registration counted NaN voxels as 0, and a model that returns |
|   | an image ignored `task.metric` and `task.smoothness` |
"""

import base64
import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

import stn.models
from stn._base.errors import InputError
from stn.data.collection import Collection
from stn.data.csv_rows import TOP_ROWS
from stn.data.names import plain_heading
from stn.data.readers.base import digest_of
from stn.data.samples import SPLITS
from stn.data.sources import arrays, table
from stn.data.sources.files import Files
from stn.data.spec import DataSpec
from stn.data.splits import Splitter
from stn.data.splits.cut import NO_SPLIT
from stn.data.splits.record import look_up, split_numbers

Stored = dict[str, Any]

_CUT_KEYS = ("val_size", "test_size", "split_seed", "limit", "group", "group_column")
# The settings that stand for the behavior of earlier releases.
_MIGRATED_KEYS = {
    "data": ("strict", "eight_bit", "encoding", "label_column"),
    "task": ("metric", "smoothness", "mask_missing"),
}


def checkpoint_up_to_date(content: Stored) -> Stored:
    """`content` may be damaged: its fields are checked afterwards."""
    version = content["format_version"]
    if version < 2:
        content = {**content, "task_options": {}, "task_state": {}}
        if isinstance(content.get("data"), dict):
            content["data"] = {**content["data"], "reading": "format 1"}
    if not all(isinstance(content.get(key), dict) for key in ("data", "config", "task_state")):
        return content
    try:
        if version < 3:
            content = _with_format_3_data(content)
        if version < 4:
            content = _with_registration_options(_with_reading_as_settings(content))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError("the checkpoint is damaged: its 'data' is unreadable") from error
    return {**content, "config": config_up_to_date(content["config"])}


def config_up_to_date(config: Stored, checkpoint: Stored | None = None) -> Stored:
    """A run's config. To continue the run, pass its last checkpoint, which is up to date already.

    A config has no format version, so what depends on that is taken from the checkpoint.
    """
    if "suggested" in config:  # every run since format 4 has this key
        return config
    model, task, save = (config.get(key) for key in ("model", "task", "save"))
    if isinstance(task, dict) and task.get("name") == "keypoints" and "units" not in task:
        frame = task.get("frame")  # "stored" was the default, which the task's state now holds
        config = {**config, "task": {**task, "frame": None if frame == "stored" else frame}}
    if isinstance(model, dict) and model.get("name") in stn.models.names():
        # An option that is younger than the run had its default.
        config = {**config, "model": stn.models._config_of(model["name"]) | model}
    if isinstance(save, dict):
        config = {**config, "save": {"keep": "best", **save}}
    for section, keys in _MIGRATED_KEYS.items() if checkpoint else ():
        migrated = checkpoint["config"].get(section, {})  # type: ignore[index]
        keys += ("options",) if _is_emnist(migrated) else ()
        if values := {key: migrated[key] for key in keys if key in migrated}:
            config = {**config, section: config.get(section, {}) | values}
    return config


def summary_up_to_date(summary: Stored) -> Stored:
    only_other_headline = {"val_error", "test_error"} & summary.keys()
    return {"headline": "error" if only_other_headline else "accuracy"} | summary


def record_up_to_date(stored: Stored, collection: Collection, splitter: Splitter) -> Stored:
    """A checkpoint's `data` entry, with format 2's digests of files turned into a record.

    That takes the files themselves, so it can't be done when the checkpoint is opened.
    """
    if (old := stored.get("stored_digests")) is None:
        return stored
    stored = {key: value for key, value in stored.items() if key != "stored_digests"}
    digests = _digests_of_files(collection)
    has_same_labels = stored["fingerprint"] == splitter.fingerprint
    if has_same_labels and hashlib.sha256(digests.tobytes()).hexdigest()[:16] == old["content"]:
        return stored  # the data is unchanged, so the run's settings give its splits again
    places = look_up(digests, *(np.array(old[key], np.int64) for key in ("digests", "splits")))
    if has_same_labels and collection.names:  # the files were only saved again or edited
        again = split_numbers(splitter.cut_again(stored), len(places))
        places = np.where(places == NO_SPLIT, again, places)
    record = splitter.record_of(places)
    return stored | {"fingerprint": None} | ({"record": record._asdict()} if record else {})


def _digests_of_files(collection: Collection) -> np.ndarray:
    """Of each sample as its source holds it."""
    digests = []
    for part in collection.parts:
        store, target = part.samples.store, part.preprocessing
        for index in range(len(part.samples)):
            if isinstance(store, Files):
                digests.append(digest_of(Path(store.paths[index]).read_bytes()))
            elif isinstance(store, arrays.ArrayRows):
                digests.append(digest_of(store.rows[index]))
            else:
                digests.append(digest_of(store.decode([index], target).tensor(target).numpy()))
    return np.frombuffer(b"".join(digests), "<i8")


def _with_format_3_data(content: Stored) -> Stored:
    """It goes on with the splits, and the way of reading, that it began with."""
    data, section = content["data"], content["config"].get("data") or {}
    way = data.get("reading", "plain")
    new = {
        "fingerprint": data.get("fingerprint"),
        "class_names": data.get("class_names", []),
        "samples": 0,
        "cut": {key: section[key] for key in _CUT_KEYS if key in section},
        "reading": {
            "inferred_range": section.get("value_range") is None,
            "pictures": {"format 1": "bytes", "plain": "own", "ranged": "ranged"}[way],
            "strict": False,
            "upright_emnist": way != "format 1",
        },
    }
    new["cut"] = {"group": None, "group_column": None, **new["cut"], "copies": "none"}
    if way == "plain" and section.get("name") != "files":  # data sets gave 8 bits
        new["reading"]["pictures"] = "bytes"
    if "content" in data:  # shipped weights have this without the splits
        had = [base64.b64decode(data.get("splits", {}).get(split, "")) for split in SPLITS]
        digests = np.frombuffer(b"".join(had), "<i8").tolist()
        places = [place for place, own in enumerate(had) for _ in range(len(own) // 8)]
        new["stored_digests"] = {"content": data["content"], "digests": digests, "splits": places}
        new["samples"] = len(digests)
    state = dict(content["task_state"])
    if "mean_shape" in state:
        frame = content.get("task_options", {}).get("frame", "stored")
        state = {"frame": frame, "units": "pixels", "missing": [], **state}
    if "alphabet" in state:
        state = {"direction": "visual", **state}
    return {**content, "data": new, "task_state": state}


def _with_reading_as_settings(content: Stored) -> Stored:
    data, section = content["data"], dict(content["config"].get("data") or {})
    flags, preprocessing = data["reading"], content["preprocessing"]
    name = str(section.get("name"))
    reads_images = name in ("files", "torchvision") or "." in name
    if flags["pictures"] == "bytes":
        preprocessing = {**preprocessing, "eight_bit": True}
        section |= {"eight_bit": True} if reads_images else {}
    if not flags["strict"] and reads_images:
        section["strict"] = False
    if not flags["strict"] and name == "files":
        # If the file has moved, the reader will ask for these keys.
        with contextlib.suppress(OSError, InputError):
            section |= _guessed_for_table(section)
    if not flags["upright_emnist"] and _is_emnist(section):
        section["options"] = {"transform": None, **(section.get("options") or {})}
    reading = {
        "inferred_range": flags["inferred_range"],
        "range_of_images": flags["pictures"] == "ranged",
    }
    data = {**data, "reading": reading}
    if "cut" in data:
        data["cut"] = {**data["cut"], "min_test_per_class": 0}
    config = content["config"] | ({"data": section} if section else {})
    return {**content, "data": data, "preprocessing": preprocessing, "config": config}


def _is_emnist(section: Stored) -> bool:
    return str(section.get("dataset")).lower() == "emnist"


def _guessed_for_table(section: Stored) -> Stored:
    """The encoding and the label column that formats 1 and 2 took for the run's CSV file."""
    path = Path(section.get("root") or "")
    guessed: Stored = {}
    if arrays.recognizes(path) or not table.recognizes(path):
        return guessed
    try:
        rows = table.read_rows(path, DataSpec(encoding=section.get("encoding"), strict=False))
    except InputError:  # what was not UTF-8 was taken for Windows-1252
        guessed["encoding"] = "cp1252"
        rows = table.read_rows(path, DataSpec(encoding="cp1252", strict=False))
    if section.get("label_column") is None and not section.get("target_columns"):
        # The first heading in this order won, whatever the task, and a tie was no error.
        order = [name for names in table.LABEL_HEADINGS for name in names]
        for _, row in rows[:TOP_ROWS]:
            headings = [cell for cell in row if plain_heading(cell) in order]
            if len(headings) > 1:
                first = min(headings, key=lambda cell: order.index(plain_heading(cell)))
                return guessed | {"label_column": first}
    return guessed


def _with_registration_options(content: Stored) -> Stored:
    if content["task"] != "registration":
        return content
    given, config = content.get("task_options", {}), content["config"]
    changes: Stored = {"mask_missing": False}
    for key, default in (("metric", "lncc+mse"), ("smoothness", 0.04)):
        if key in given and (given[key] == default or content["model"]["name"] == "registration"):
            changes[key] = None
    config = {**config, "task": (config.get("task") or {}) | changes}
    return {**content, "task_options": given | changes, "config": config}
