"""Helpers that compare an interrupted and resumed run with an uninterrupted one."""

from tests.runs import rows, same_weights


def validations(folder):
    return [
        (row["step"], row["epoch"], row["val_loss"])
        for row in rows(folder / "metrics.csv")
        if row["val_loss"]
    ]


def assert_same_result(folder, summary, uninterrupted):
    assert same_weights(folder, uninterrupted[0]) and same_weights(folder, uninterrupted[0], "best")
    assert validations(folder) == validations(uninterrupted[0])
    for key in ("test_loss", "best_step", "train_samples_seen"):
        assert summary[key] == uninterrupted[1][key]


def crash(*_):
    raise MemoryError
