"""Brings what an earlier release stored up to date, as it is opened. Nothing else knows of that.

| Format | Differs from the next in |
|---|---|
| 1 | Tasks had no options and no state; the summary didn't name its headline |
| 2 | Splits ignored copies, and were recorded by each file's digest; fewer inputs were refused |
"""

import base64
from typing import Any

import numpy as np

import stn.models
from stn._base.errors import InputError
from stn.data.samples import SPLITS

Stored = dict[str, Any]

_CUT_KEYS = ("val_size", "test_size", "split_seed", "limit", "group", "group_column")


def checkpoint_up_to_date(content: Stored) -> Stored:
    """`content` may be damaged: its fields are checked afterwards."""
    if content["format_version"] < 2:
        content = {**content, "task_options": {}, "task_state": {}}
        if isinstance(content.get("data"), dict):
            content["data"] = {**content["data"], "reading": "format 1"}
    sections = (content.get(key) for key in ("data", "config", "task_state"))
    if content["format_version"] < 3 and all(isinstance(each, dict) for each in sections):
        try:
            content = _with_format_3_data(content)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError("the checkpoint is damaged: its 'data' is unreadable") from error
    if isinstance(content.get("config"), dict):
        content = {**content, "config": config_up_to_date(content["config"])}
    return content


def config_up_to_date(config: Stored) -> Stored:
    """A model's option that is younger than the run had its default."""
    model, task = config.get("model"), config.get("task")
    if isinstance(task, dict) and task.get("name") == "keypoints" and "units" not in task:
        frame = task.get("frame")  # "stored" was the default, which the task's state now holds
        config = {**config, "task": {**task, "frame": None if frame == "stored" else frame}}
    if isinstance(model, dict) and model.get("name") in stn.models.names():
        return {**config, "model": stn.models._config_of(model["name"]) | model}
    return config


def summary_up_to_date(summary: Stored) -> Stored:
    only_other_headline = {"val_error", "test_error"} & summary.keys()
    return {"headline": "error" if only_other_headline else "accuracy"} | summary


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
