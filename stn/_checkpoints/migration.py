"""Converts the checkpoints, configs and summaries of earlier releases when they are opened.

No other module knows about the earlier formats. This is how each of them differs from the format
that followed it:

- Format 1: Tasks had no options and no state, and the summary didn't name its primary metric.
  Grayscale images with more than 8 bits were reduced to 8 bits, and EMNIST was not transposed.
- Format 2: Splitting ignored duplicates, and the splits were recorded as a hash of each file.
  Fewer inputs were rejected, and a CSV file's encoding and label column were guessed.
- Format 3: Flags in the checkpoint, instead of config settings, said whether to read the data as
  formats 1 and 2 did. A rare class could be missing from the test split. Registration treated NaN
  voxels as zeros. The model `registration` returned an image and computed its own loss, so it
  ignored `task.metric` and `task.smoothness`.
"""

import base64
import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

import stn.models
from stn._base.errors import InputError
from stn.data.collection import SampleCollection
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
# The config keys, by section, that `migrate_checkpoint` may set to reproduce the behavior of
# earlier releases. `migrate_config` copies them from the checkpoint when a run is resumed.
_MIGRATED_KEYS: dict[str, tuple[str, ...]] = {
    "data": ("strict", "eight_bit", "encoding", "label_column"),
    "task": ("metric", "smoothness", "padding_mode", "mask_missing"),
}


def migrate_checkpoint(content: Stored) -> Stored:
    """Convert a loaded checkpoint to the current format.

    `content` has not been validated and may be damaged. The caller checks its fields afterward.
    """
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
        raise InputError("the checkpoint is damaged: its 'data' entry is unreadable") from error
    return {**content, "config": migrate_config(content["config"])}


def migrate_config(config: Stored, checkpoint: Stored | None = None) -> Stored:
    """Convert the config of an earlier run to the current format.

    Some settings depend on the format version, which only checkpoints store. So if the run will be
    resumed, pass its last checkpoint, already converted to the current format. Those settings are
    then copied from the checkpoint.
    """
    if "suggested" in config:  # Only the configs of format 4 and later have this key.
        return config
    model, task, save = (config.get(key) for key in ("model", "task", "save"))
    if isinstance(task, dict) and task.get("name") == "keypoints" and "units" not in task:
        # In earlier formats, `task.frame` had the default value "stored". Replace that value with
        # None, because the task now restores `frame` from the checkpoint's `task_state`.
        frame = task.get("frame")
        config = {**config, "task": {**task, "frame": None if frame == "stored" else frame}}
    if isinstance(model, dict) and model.get("name") in stn.models.names():
        if model["name"] == "registration" and model.get("penalties") is None:
            model = {**model, "penalties": {"smoothness": 0.01}}  # This was the model's default.
        # Fill in the defaults of model options that were added after the run was made.
        config = {**config, "model": stn.models._config_of(model["name"]) | model}
    if isinstance(save, dict):
        config = {**config, "save": {"keep": "best", **save}}
    for section, keys in _MIGRATED_KEYS.items() if checkpoint else ():
        migrated = checkpoint["config"].get(section, {})  # type: ignore[index]
        keys += ("options",) if _is_emnist(migrated) else ()
        if values := {key: migrated[key] for key in keys if key in migrated}:
            config = {**config, section: config.get(section, {}) | values}
    return config


def migrate_summary(summary: Stored) -> Stored:
    """Add the primary metric's name ("headline") to a run's summary if it is missing."""
    error_keys = {"val_error", "test_error"} & summary.keys()
    return {"headline": "error" if error_keys else "accuracy"} | summary


def migrate_split_record(
    stored: Stored, collection: SampleCollection, splitter: Splitter
) -> Stored:
    """Return a checkpoint's `data` entry, with its record of the splits in the current format.

    Format 2 recorded the splits as a hash of each file. Converting these hashes requires reading
    the data files, so it can't be done when the checkpoint is opened.
    """
    if (old := stored.get("stored_digests")) is None:
        return stored
    stored = {key: value for key, value in stored.items() if key != "stored_digests"}
    digests = _digests_of_files(collection)
    has_same_labels = stored["fingerprint"] == splitter.fingerprint
    if has_same_labels and hashlib.sha256(digests.tobytes()).hexdigest()[:16] == old["content"]:
        return stored  # The data is unchanged, so the run's settings reproduce its splits.
    split_ids = look_up(digests, *(np.array(old[key], np.int64) for key in ("digests", "splits")))
    # If the labels are unchanged, assume that a file with an unknown hash is one of the run's
    # samples that has since been edited or saved again. To find the split of each such file, split
    # the data again with the run's settings.
    if has_same_labels and collection.names:
        repeated = split_numbers(splitter.split_again(stored), len(split_ids))
        split_ids = np.where(split_ids == NO_SPLIT, repeated, split_ids)
    record = splitter.record_of(split_ids)
    return stored | {"fingerprint": None} | ({"record": record._asdict()} if record else {})


def _digests_of_files(collection: SampleCollection) -> np.ndarray:
    """Return a 64-bit hash for each sample.

    If a sample is a file or a row of an array, its bytes are hashed. Any other sample is decoded
    first, and the resulting tensor is hashed.
    """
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
    """Convert a checkpoint's `data` and `task_state` entries from format 2 to format 3.

    The converted run keeps its original splits, and reads its data as it did before.
    """
    data, section = content["data"], content["config"].get("data") or {}
    reading_mode = data.get("reading", "plain")
    new = {
        "fingerprint": data.get("fingerprint"),
        "class_names": data.get("class_names", []),
        "samples": 0,
        "cut": {key: section[key] for key in _CUT_KEYS if key in section},
        "reading": {
            "inferred_range": section.get("value_range") is None,
            "pictures": {"format 1": "bytes", "plain": "own", "ranged": "ranged"}[reading_mode],
            "strict": False,
            "upright_emnist": reading_mode != "format 1",
        },
    }
    new["cut"] = {"group": None, "group_column": None, **new["cut"], "copies": "none"}
    # Format 2 reduced images to 8 bits per channel ("bytes") if they came from a `Dataset` class,
    # so keep doing that. It did not reduce the images that stn read from image files.
    if reading_mode == "plain" and section.get("name") != "files":
        new["reading"]["pictures"] = "bytes"
    if "content" in data:
        # Treat a missing "splits" key as empty, because stn's bundled pretrained models lack it.
        split_digests = [
            base64.b64decode(data.get("splits", {}).get(split, "")) for split in SPLITS
        ]
        digests = np.frombuffer(b"".join(split_digests), "<i8").tolist()
        split_ids = [
            split_id
            for split_id, packed in enumerate(split_digests)
            for _ in range(len(packed) // 8)
        ]
        new["stored_digests"] = {
            "content": data["content"],
            "digests": digests,
            "splits": split_ids,
        }
        new["samples"] = len(digests)
    state = dict(content["task_state"])
    if "mean_shape" in state:
        frame = content.get("task_options", {}).get("frame", "stored")
        state = {"frame": frame, "units": "pixels", "missing": [], **state}
    if "alphabet" in state:
        state = {"direction": "visual", **state}
    return {**content, "data": new, "task_state": state}


def _with_reading_as_settings(content: Stored) -> Stored:
    """Convert format 3's `reading` flags to the equivalent settings in the config's `data`."""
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
        # Formats 1 and 2 guessed a CSV file's encoding and label column, so repeat those guesses.
        # Guessing fails if the file has moved. Ignore that error, because the user is asked for
        # these settings later, when the file is read.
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
    """Return the encoding and label column that formats 1 and 2 guessed for the run's CSV file."""
    path = Path(section.get("root") or "")
    guessed: Stored = {}
    if arrays.recognizes(path) or not table.recognizes(path):
        return guessed
    try:
        rows = table.read_rows(path, DataSpec(encoding=section.get("encoding"), strict=False))
    except InputError:  # Formats 1 and 2 read any file that was not UTF-8 as Windows-1252.
        guessed["encoding"] = "cp1252"
        rows = table.read_rows(path, DataSpec(encoding="cp1252", strict=False))
    if section.get("label_column") is None and not section.get("target_columns"):
        # If several headings could name the label column, choose the one that comes first in
        # `order`. Formats 1 and 2 did this for every task, instead of raising an error.
        order = [name for names in table.LABEL_HEADINGS for name in names]
        for _, row in rows[:TOP_ROWS]:
            headings = [cell for cell in row if plain_heading(cell) in order]
            if len(headings) > 1:
                first = min(headings, key=lambda cell: order.index(plain_heading(cell)))
                return guessed | {"label_column": first}
    return guessed


def _with_registration_options(content: Stored) -> Stored:
    """Set a registration task's options so that it behaves as it did in format 3."""
    if content["task"] != "registration":
        return content
    given, config = content.get("task_options", {}), content["config"]
    changes: Stored = {"mask_missing": False}
    if content["model"]["name"] == "registration":
        # In format 3, the `registration` model computed its own loss. Now the task computes the
        # loss, and these options make it the same as before.
        padding_mode = content["model"]["options"].get("padding_mode", "zeros")
        changes |= {"metric": "raw_mse", "smoothness": 0.0, "padding_mode": padding_mode}
    config = {**config, "task": (config.get("task") or {}) | changes}
    return {**content, "task_options": given | changes, "config": config}
