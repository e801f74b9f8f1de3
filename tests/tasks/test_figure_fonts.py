"""Choosing fonts for the class names in figures."""

import torch
from matplotlib.figure import Figure

from stn.tasks import Classification, Results, _figures


def test_a_name_gets_a_font_that_has_it_or_else_its_number(tmp_path, monkeypatch):
    # Matplotlib's STIX font can draw the second name. The third is an unassigned code point.
    names, drawn = ["café", "\u2a0c\U0001d49c", "\u0378"], []
    monkeypatch.setattr(
        Figure, "savefig", lambda self, path, **_: (drawn.append(self), path.touch())
    )
    task = Classification()
    task.class_names = names
    task.report(Results([], dict.fromkeys(["target", "predicted"], torch.arange(3)), []), tmp_path)
    labels = drawn[-1].axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == [*names[:2], "#2"]
    assert len(labels[1].get_fontfamily()) > 1 and _figures.families_for("a") == ["DejaVu Sans"]
