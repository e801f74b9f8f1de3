"""The panels, labels and notes of curves.png."""

from types import SimpleNamespace

import pytest

from stn.nn import MLPLocalizer, SpatialTransformer
from stn.training import Learner
from stn.training.watch import LearningCurves, _curves


@pytest.fixture
def draw(tmp_path, monkeypatch):
    def figure_of(table, module=None):
        figures = []
        monkeypatch.setattr(_curves, "save_figure", lambda figure, *_, **__: figures.append(figure))
        (tmp_path / "metrics.csv").write_text(table)
        LearningCurves(tmp_path).on_fit_end(SimpleNamespace(is_global_zero=True), module)
        return figures[0]

    return figure_of


def test_only_metrics_that_change_get_a_labeled_panel(draw):
    figure = draw(
        "step,lr,train_loss,val_$x^$,constant,empty,once,transformer/rotation\n"
        "1,1e-8,2,0.1,0.5,nan,,1e-6\n"
        "2,2e-8,1,0.2,0.5,inf,3,3e-6\n"
    )
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "$x^$", "learning rate"]
    assert {axes.get_xlabel() for axes in figure.axes} == {"training step"}
    figure.draw_without_rendering()  # This fails if the name is parsed as a formula.


def test_a_run_of_one_step_shows_its_loss(draw):
    assert [axes.get_ylabel() for axes in draw("step,lr,train_loss\n1,0.1,2\n").axes] == ["loss"]


@pytest.mark.parametrize(
    ("smoothing", "penalty", "weight", "included"),
    [
        (0.2, 1, 1, "label smoothing of 0.2 and penalties"),
        (0.2, 1, 0, "label smoothing of 0.2"),
        (0, 1, 1, "penalties"),
        (0, 0, 1, None),
    ],
)
def test_the_note_names_what_only_the_training_loss_includes(
    draw, smoothing, penalty, weight, included
):
    model = SpatialTransformer(MLPLocalizer(1), penalties={"identity": penalty})
    learner = Learner(model, {"loss": {"label_smoothing": smoothing, "penalty_weight": weight}})
    figure = draw("step,train_loss\n1,2\n2,1\n", learner)
    notes = [" ".join(text.get_text().split()) for text in figure.texts]
    expected = f"The training loss includes {included}. The validation loss does not."
    assert notes == ([expected] if included else [])
