"""A string for each picture, of any length and alphabet."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stn._base.checks import check_name
from stn._base.errors import InputError
from stn._base.files import write_table
from stn.data.names import composed
from stn.data.samples import Sample, Samples
from stn.tasks._figures import draw_examples, families_for
from stn.tasks.base import Results, Task, require_outputs

log = logging.getLogger(__name__)

_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "N", "AN": "N", "CS": "S", "ES": "S"}
_STEM = r"([^/]*?)(?:\.[^./]*)?$"


class Text(Task):
    """Logits (N, steps, 1 + characters), trained with CTC. Class 0 is the blank.

    Targets are code points, then -1. On plain loaders they are strings.

    Args:
        pattern: a regular expression. Its match in a file's relative path, or what its first
            brackets capture, is the label. By default that is a CSV file's cell, or else the
            file's name without its suffix.
        alphabet: the characters, for plain loaders. By default those of the training labels.
        direction: "ltr" or "rtl", the way that lines are read; by default that of most characters.
            Labels and predictions are in reading order, and the model's steps run left to right.
            With "visual", labels are taken to run left to right too.
    """

    headline = "word_accuracy"
    maximize = True
    output_name = "logits"
    columns = ("text", "confidence")
    label_headings = ("text", "transcription")
    stored = ("alphabet", "direction")
    distortion_task = "text"
    report_files = ("mistakes.csv", "mistakes.png")

    def __init__(
        self,
        *,
        pattern: str | None = None,
        alphabet: str | None = None,
        direction: str | None = None,
    ) -> None:
        if direction is not None:
            check_name("direction", direction, ("ltr", "rtl", "visual"))
        self.direction = direction or (_direction_of(alphabet) if alphabet else None)
        try:
            self._pattern = None if pattern is None else re.compile(pattern)
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from error
        self.alphabet = sorted(set(composed(alphabet or "")))
        self.output_size = 1 + len(self.alphabet)
        self._longest = 0, ""  # the steps that it needs, and which label that is

    def read_all(self, samples: Samples) -> Tensor:
        labels = [self._label(samples, index) for index in range(len(samples))]
        self.direction = self.direction or _direction_of("".join(labels))
        targets = self.encode(labels)
        need, index = _steps_needed(targets).max(0)
        which = f"{samples.where(int(index))}: the label {labels[index]!r}"
        self._longest = max(self._longest, (int(need), which))
        return targets

    def _label(self, samples: Samples, index: int) -> str:
        where = samples.where(index)
        try:
            value = None if self._pattern else samples.values.text(index)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        if value is None:
            if samples.names is None:
                raise InputError(f"{samples.source} has no labels, and no file names to read")
            if not (match := re.search(self._pattern or _STEM, composed(samples.name(index)))):
                raise InputError(f"{where}: task.pattern doesn't match {samples.name(index)}")
            value = match[min(match.re.groups, 1)] or ""
        if not (label := _plain(value)):
            raise InputError(f"{where}: the label is empty")
        return label

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        width = max(part.shape[1] for part in parts)
        return [F.pad(part, (0, width - part.shape[1]), value=-1) for part in parts]

    def fit(self, targets: Tensor, train: Tensor) -> None:
        seen = {chr(code) for code in targets[train].unique().tolist() if code >= 0}
        self.alphabet = sorted(seen.union(self.alphabet))
        self.output_size = 1 + len(self.alphabet)

    def encode(self, targets: Tensor | Sequence[str]) -> Tensor:
        if isinstance(targets, Tensor):
            return targets
        return _codes([_reordered(_plain(label), self.direction) for label in targets])

    def _text(self, codes: Tensor) -> str:
        drawn = "".join(chr(code) for code in codes.tolist() if code >= 0)
        return _reordered(drawn, self.direction)

    def check(self, outputs: Any, targets: Tensor) -> None:
        if not (isinstance(outputs, Tensor) and outputs.dim() == 3):
            raise InputError("task=text needs logits (N, steps, classes); try model=st_crnn")
        require_outputs("logits", outputs, [outputs.shape[1], self.output_size])
        _require_steps(*self._longest, outputs.shape[1])

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each label's negative log probability. CUDA's CTC is not deterministic, so on the CPU."""
        targets = targets.cpu().long()
        codes = _codes(["".join(self.alphabet)])[0].long()
        classes = 1 + torch.searchsorted(codes, targets).clamp(max=len(codes) - 1)
        steps = torch.full((len(outputs),), outputs.shape[1])
        log_odds = outputs.float().log_softmax(2).transpose(0, 1).cpu()
        return F.ctc_loss(log_odds, classes, steps, (targets >= 0).sum(1), reduction="none")

    def _unseen(self, targets: Tensor) -> Tensor:
        known = _codes(["".join(self.alphabet)])
        return ((targets >= 0) & ~torch.isin(targets, known)).any(1)

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.cpu()
        if outputs.shape[2] != 1 + len(self.alphabet) or self._unseen(targets).any():
            raise InputError(
                "give Text an alphabet with every character of the labels, and the model one class "
                f"more; it has {len(self.alphabet)}, and the model {outputs.shape[2]}"
            )
        need, index = _steps_needed(targets).max(0)
        _require_steps(int(need), f"the label {self._text(targets[index])!r}", outputs.shape[1])
        return (self._losses(outputs, targets).sum() / (targets >= 0).sum()).to(outputs.device)

    def decode(self, outputs: Tensor) -> list[str]:
        """The likeliest class at each step, less repeats and then blanks."""
        rows = (row.unique_consecutive().tolist() for row in outputs.argmax(2).cpu())
        drawn = ("".join(self.alphabet[i - 1] for i in row if i) for row in rows)
        return [_reordered(text, self.direction) for text in drawn]

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets = targets.cpu()
        pairs = zip(map(self._text, targets), self.decode(outputs), strict=True)
        edits = torch.tensor([_edit_distance(*pair) for pair in pairs])
        # A label that the model can't write is an error, but has no finite loss.
        writable = ~self._unseen(targets) & (_steps_needed(targets) <= outputs.shape[1])
        lengths = (targets >= 0).sum(1)
        return {
            "loss": self._losses(outputs, targets).nan_to_num(torch.nan, 0) * writable,
            "word_accuracy": edits == 0,
            "edits": edits,
            "length": lengths,
            "writable": lengths * writable,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        return {
            "loss": means["loss"] / means["writable"].clamp(min=1e-12),
            "word_accuracy": means["word_accuracy"],
            "character_error_rate": means["edits"] / means["length"],
        }

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """The confidence is the string's probability, over all the ways to align it."""
        texts = self.decode(outputs)
        chances = (
            (-self._losses(outputs, _codes([_reordered(t, self.direction) for t in texts])))
            .exp()
            .tolist()
        )
        return [(text, round(chance, 6)) for text, chance in zip(texts, chances, strict=True)]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        scores = self.scores(inputs, outputs, targets)
        faults = (scores["edits"] + scores["loss"].tanh() / 2).where(
            scores["edits"] > 0, -torch.inf
        )
        return {"fault": faults, "unwritable": scores["writable"] == 0}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        rows = [
            [
                results.names[at],
                self._text(target),
                *self.predict(input, output[None], (), folder)[0],
            ]
            for at, input, output, target in results.worst
        ]
        write_table(folder / "mistakes.csv", [["sample", "true", *self.columns], *rows])
        titles = [f"{true[:24]} as {got[:24]}" for _, true, got, _ in rows]
        titles = [t if families_for(t) else f"row {i + 1}" for i, t in enumerate(titles)]
        draw_examples([e.input for e in results.worst], titles, folder / "mistakes.png")
        if count := int(results.details["unwritable"].sum()):
            log.warning("%d labels have unseen characters or are too long: all are errors", count)
        return {"unwritable_labels": count}


def _plain(label: str) -> str:
    """Without differences that no picture shows, such as between kinds of space."""
    return re.sub(r"\s", " ", composed(label))


def _codes(labels: Sequence[str]) -> Tensor:
    rows = [torch.tensor([*map(ord, label)] or [-1], dtype=torch.int32) for label in labels]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def _kinds(text: str) -> str:
    """For each character R or L, the way that it runs; N for a digit; S for what joins digits."""
    return "".join(_KINDS.get(unicodedata.bidirectional(character), " ") for character in text)


def _direction_of(text: str) -> str:
    kinds = _kinds(text)
    return "rtl" if kinds.count("R") > kinds.count("L") else "ltr"


def _reordered(text: str, direction: str | None) -> str:
    """From reading order to left to right, or back. Numbers and Latin words keep their order."""
    if direction not in ("ltr", "rtl") or (direction == "ltr" and "R" not in _kinds(text)):
        return text
    if direction == "rtl":
        parts = re.finditer(r"[LN](S?[LN]|(?<=L)[S ]+L)*|.", _kinds(text))
        return "".join(reversed([text[part.start() : part.end()] for part in parts]))
    for run in re.finditer(r"R([RNS ]*R)?", _kinds(text)):
        text = (
            text[: run.start()]
            + _reordered(text[run.start() : run.end()], "rtl")
            + text[run.end() :]
        )
    return text


def _steps_needed(targets: Tensor) -> Tensor:
    """One for each character, and a blank between any two that are the same."""
    repeats = (targets[:, 1:] == targets[:, :-1]) & (targets[:, 1:] >= 0)
    return (targets >= 0).sum(1) + repeats.sum(1)


def _require_steps(need: int, which: str, steps: int) -> None:
    if need > steps:
        raise InputError(
            f"{which} needs {need} steps, but the model has {steps}. st_crnn has one for every "
            "4 pixels of its width, so widen model.glimpse_size"
        )


def _edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, start=1):
        above, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]
