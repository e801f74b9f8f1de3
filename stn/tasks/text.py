"""The text recognition task. Each image's label is a string of any length, in any alphabet."""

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
from stn.data.names import normalized_name
from stn.data.samples import Sample, Samples
from stn.tasks._figures import draw_examples, families_for
from stn.tasks.base import Results, Task, require_outputs

log = logging.getLogger(__name__)

# Maps Unicode's bidirectional classes to four simpler ones: "R" (right to left), "L" (left to
# right), "N" (a digit) and "S" (a separator within a number).
_BIDI_CLASSES = {"R": "R", "AL": "R", "L": "L", "EN": "N", "AN": "N", "CS": "S", "ES": "S"}
_STEM = r"([^/]*?)(?:\.[^./]*)?$"


class Text(Task):
    """Text recognition, trained with the connectionist temporal classification (CTC) loss.

    The model returns logits of shape (N, steps, 1 + characters), where class 0 is the CTC blank.
    Targets are rows of Unicode code points, padded with -1. If you use your own PyTorch data
    loader, the targets can be strings instead.

    Args:
        pattern: A regular expression that is searched for in each file's relative path. The label
            is its first group, or the whole match if it has no group. Without a pattern, the label
            comes from the dataset's CSV file. If the dataset has no labels, the label is the file's
            name without its suffix.
        alphabet: All characters that can occur. By default, these are the characters of the
            training labels. You must give the alphabet if you use your own PyTorch data loader.
        direction: The reading direction, "ltr" (left to right) or "rtl" (right to left). The
            default is the direction of most characters. Labels and predictions are in reading
            order, while the model's steps always run from left to right. Use "visual" if the labels
            already list the characters from left to right, as they appear in the image.

    Raises:
        ValueError: If `pattern` is not a valid regular expression, or `direction` is unknown.

    Examples:
        >>> import torch
        >>> import stn
        >>> logits = torch.eye(3)[torch.tensor([[1, 1, 0, 1, 2]])]  # a, a, blank, a, b
        >>> stn.tasks.Text(alphabet="ab").decode(logits)
        ['aab']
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
            raise ValueError(
                f"pattern is not a regular expression: {pattern!r} ({error})"
            ) from error
        self.alphabet = sorted(set(normalized_name(alphabet or "")))
        self.output_size = 1 + len(self.alphabet)
        # The number of CTC steps that the longest label needs, and a description of that label for
        # error messages.
        self._longest = 0, ""

    def read_all(self, samples: Samples) -> Tensor:
        """Return each sample's label as a row of Unicode code points, padded with -1."""
        labels = [self._label(samples, index) for index in range(len(samples))]
        self.direction = self.direction or _direction_of("".join(labels))
        targets = self.encode(labels)
        needed, index = _steps_needed(targets).max(0)
        description = f"{samples.where(int(index))}: the label {labels[index]!r}"
        self._longest = max(self._longest, (int(needed), description))
        return targets

    def _label(self, samples: Samples, index: int) -> str:
        where = samples.where(index)
        try:
            value = None if self._pattern else samples.values.text(index)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        if value is None:
            if samples.names is None:
                raise InputError(
                    f"{samples.source} has no labels, and no file names to read them from; give "
                    "a label for each sample"
                )
            if not (
                match := re.search(self._pattern or _STEM, normalized_name(samples.name(index)))
            ):
                raise InputError(
                    f"{where}: task.pattern doesn't match {samples.name(index)}; change the "
                    "pattern, or rename the file"
                )
            value = match[min(match.re.groups, 1)] or ""
        if not (label := _normalized(value)):
            raise InputError(f"{where}: the label is empty; fill it in, or remove the sample")
        return label

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        """Pad the targets of all splits with -1 to the length of the longest label."""
        width = max(part.shape[1] for part in parts)
        return [F.pad(part, (0, width - part.shape[1]), value=-1) for part in parts]

    def fit(self, targets: Tensor, train: Tensor) -> None:
        """Add the characters of the training labels to the alphabet, and set the output size."""
        seen = {chr(code) for code in targets[train].unique().tolist() if code >= 0}
        self.alphabet = sorted(seen.union(self.alphabet))
        self.output_size = 1 + len(self.alphabet)

    def encode(self, targets: Tensor | Sequence[str]) -> Tensor:
        """Convert each string to a row of Unicode code points, padded with -1.

        The characters in each row are ordered from left to right, as they appear in the image.

        If `targets` is already a tensor, it is returned unchanged.
        """
        if isinstance(targets, Tensor):
            return targets
        return _code_points([_reordered(_normalized(label), self.direction) for label in targets])

    def _text(self, codes: Tensor) -> str:
        visual = "".join(chr(code) for code in codes.tolist() if code >= 0)
        return _reordered(visual, self.direction)

    def check(self, outputs: Any, targets: Tensor) -> None:
        """Check the logits' shape, and that their sequence is long enough for the longest label."""
        if not (isinstance(outputs, Tensor) and outputs.dim() == 3):
            raise InputError("task=text needs logits (N, steps, classes); try model=st_crnn")
        require_outputs("logits", outputs, [outputs.shape[1], self.output_size])
        _require_steps(*self._longest, outputs.shape[1])

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's CTC loss: the negative log probability of the sample's label.

        The loss is computed on the CPU, because CUDA's CTC is not deterministic.
        """
        targets = targets.cpu().long()
        codes = _code_points(["".join(self.alphabet)])[0].long()
        classes = 1 + torch.searchsorted(codes, targets).clamp(max=len(codes) - 1)
        steps = torch.full((len(outputs),), outputs.shape[1])
        log_probs = outputs.float().log_softmax(2).transpose(0, 1).cpu()
        return F.ctc_loss(log_probs, classes, steps, (targets >= 0).sum(1), reduction="none")

    def _has_unknown_character(self, targets: Tensor) -> Tensor:
        """Return whether each label has a character that is not in the alphabet."""
        known = _code_points(["".join(self.alphabet)])
        return ((targets >= 0) & ~torch.isin(targets, known)).any(1)

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the CTC loss of the batch, divided by the number of characters in its labels."""
        targets = targets.cpu()
        if outputs.shape[2] != 1 + len(self.alphabet) or self._has_unknown_character(targets).any():
            raise InputError(
                "the alphabet of the Text task must contain every character of the labels. The "
                "model must have one class per character, plus one for the CTC blank. The alphabet "
                f"has {len(self.alphabet)} characters, and the model has {outputs.shape[2]} classes"
            )
        needed, index = _steps_needed(targets).max(0)
        _require_steps(int(needed), f"the label {self._text(targets[index])!r}", outputs.shape[1])
        return (self._losses(outputs, targets).sum() / (targets >= 0).sum()).to(outputs.device)

    def decode(self, outputs: Tensor) -> list[str]:
        """Convert logits to strings by greedy CTC decoding.

        This takes the most likely class at each step, merges repeated classes, and then removes the
        blanks.

        Args:
            outputs: Logits of shape (N, steps, 1 + characters).

        Returns:
            One string per sample, in reading order.
        """
        rows = (row.unique_consecutive().tolist() for row in outputs.argmax(2).cpu())
        visual = ("".join(self.alphabet[i - 1] for i in row if i) for row in rows)
        return [_reordered(text, self.direction) for text in visual]

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's loss, edit distance, label length and whether its text was right.

        The entry "writable" is the label's length if the model can output the label, and 0 if not.
        """
        targets = targets.cpu()
        pairs = zip(map(self._text, targets), self.decode(outputs), strict=True)
        edits = torch.tensor([_edit_distance(*pair) for pair in pairs])
        # The model can't output a label that is too long or has an unknown character. Such a sample
        # counts as a wrong prediction. Its loss would be infinite, so use 0 instead.
        writable = ~self._has_unknown_character(targets) & (
            _steps_needed(targets) <= outputs.shape[1]
        )
        lengths = (targets >= 0).sum(1)
        return {
            "loss": self._losses(outputs, targets).nan_to_num(torch.nan, 0) * writable,
            "word_accuracy": edits == 0,
            "edits": edits,
            "length": lengths,
            "writable": lengths * writable,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Return the loss per character, the word accuracy and the character error rate.

        The word accuracy is the fraction of samples whose whole text is predicted correctly.
        """
        return {
            "loss": means["loss"] / means["writable"].clamp(min=1e-12),
            "word_accuracy": means["word_accuracy"],
            "character_error_rate": means["edits"] / means["length"],
        }

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return each sample's predicted text, and the probability of that text.

        The probability is the sum over all CTC alignments that produce the text.
        """
        texts = self.decode(outputs)
        probabilities = (
            (-self._losses(outputs, _code_points([_reordered(t, self.direction) for t in texts])))
            .exp()
            .tolist()
        )
        return [
            (text, round(probability, 6))
            for text, probability in zip(texts, probabilities, strict=True)
        ]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the entries "fault" and "unwritable", each with one value per sample.

        "fault" measures how bad a prediction is, and is used to find the worst mistakes. For a
        wrong prediction, it is the edit distance to the label, plus a tie-breaker of up to 0.5 that
        grows with the loss. For a correct prediction, it is -inf.

        "unwritable" is true if the model can't output the label, because the label is too long or
        has a character that is not in the alphabet.
        """
        scores = self.scores(inputs, outputs, targets)
        faults = (scores["edits"] + scores["loss"].tanh() / 2).where(
            scores["edits"] > 0, -torch.inf
        )
        return {"fault": faults, "unwritable": scores["writable"] == 0}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write the worst mistakes to mistakes.csv and mistakes.png.

        Return the number of labels that the model can't output, under the key "unwritable_labels".
        """
        rows = [
            [
                results.names[position],
                self._text(target),
                *self.predict(input, output[None], (), folder)[0],
            ]
            for position, input, output, target in results.worst
        ]
        write_table(folder / "mistakes.csv", [["sample", "true", *self.columns], *rows])
        titles = [f"{true[:24]} as {predicted[:24]}" for _, true, predicted, _ in rows]
        titles = [t if families_for(t) else f"row {i + 1}" for i, t in enumerate(titles)]
        draw_examples([e.input for e in results.worst], titles, folder / "mistakes.png")
        if count := int(results.details["unwritable"].sum()):
            log.warning(
                "%d labels count as errors, because the model can't output them: each one is too "
                "long or has a character that was not in the training data",
                count,
            )
        return {"unwritable_labels": count}


def _normalized(label: str) -> str:
    """Convert a label to Unicode NFC, strip it, and turn each whitespace character into a space.

    An image can't show which Unicode form or which kind of whitespace its label uses, so these
    differences must not count as errors.
    """
    return re.sub(r"\s", " ", normalized_name(label))


def _code_points(labels: Sequence[str]) -> Tensor:
    rows = [torch.tensor([*map(ord, label)] or [-1], dtype=torch.int32) for label in labels]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def _bidi_classes(text: str) -> str:
    """Return one letter per character of `text`, which gives its bidirectional class.

    The letters are R (right to left), L (left to right), N (a digit), and S (a separator within
    numbers). Any other character gives a space.
    """
    return "".join(
        _BIDI_CLASSES.get(unicodedata.bidirectional(character), " ") for character in text
    )


def _direction_of(text: str) -> str:
    kinds = _bidi_classes(text)
    return "rtl" if kinds.count("R") > kinds.count("L") else "ltr"


def _reordered(text: str, direction: str | None) -> str:
    """Convert text from reading order to left-to-right display order, or back.

    Numbers and Latin words inside right-to-left text keep the order of their characters.
    """
    if direction not in ("ltr", "rtl") or (direction == "ltr" and "R" not in _bidi_classes(text)):
        return text
    if direction == "rtl":
        parts = re.finditer(r"[LN](S?[LN]|(?<=L)[S ]+L)*|.", _bidi_classes(text))
        return "".join(reversed([text[part.start() : part.end()] for part in parts]))
    for run in re.finditer(r"R([RNS ]*R)?", _bidi_classes(text)):
        text = (
            text[: run.start()]
            + _reordered(text[run.start() : run.end()], "rtl")
            + text[run.end() :]
        )
    return text


def _steps_needed(targets: Tensor) -> Tensor:
    """Return the number of CTC steps that each label needs.

    A step is one position in the model's output sequence. Each character takes one step. Two equal
    adjacent characters also need a blank step between them.
    """
    repeats = (targets[:, 1:] == targets[:, :-1]) & (targets[:, 1:] >= 0)
    return (targets >= 0).sum(1) + repeats.sum(1)


def _require_steps(needed: int, description: str, steps: int) -> None:
    if needed > steps:
        raise InputError(
            f"{description} needs {needed} steps, but the model has {steps}. A step is one "
            "position in the model's output sequence. st_crnn has one step for every 4 pixels of "
            "the width in model.glimpse_size, so increase that width"
        )


def _edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, start=1):
        above, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]
