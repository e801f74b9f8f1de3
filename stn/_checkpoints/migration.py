"""Brings what an earlier release stored up to date, as it is opened. Nothing else knows of that.

| Format | Differs from the next in |
|---|---|
| 1 | Tasks had no options and no state; the summary didn't name its headline |
"""

from typing import Any

import stn.models

Stored = dict[str, Any]


def checkpoint_up_to_date(content: Stored) -> Stored:
    """`content` may be damaged: its fields are checked afterwards."""
    if content["format_version"] < 2:
        content = {**content, "task_options": {}, "task_state": {}}
        if isinstance(content.get("data"), dict):
            content["data"] = {**content["data"], "reading": "format 1"}
    if isinstance(content.get("config"), dict):
        content = {**content, "config": config_up_to_date(content["config"])}
    return content


def config_up_to_date(config: Stored) -> Stored:
    """A model's option that is younger than the run had its default."""
    model = config.get("model")
    if isinstance(model, dict) and model.get("name") in stn.models.names():
        return {**config, "model": stn.models._config_of(model["name"]) | model}
    return config


def summary_up_to_date(summary: Stored) -> Stored:
    only_other_headline = {"val_error", "test_error"} & summary.keys()
    return {"headline": "error" if only_other_headline else "accuracy"} | summary
