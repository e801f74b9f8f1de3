"""Unusual input files for prediction."""

import numpy as np
from PIL import Image

from stn.training import compose, predict
from tests.images import drawing


def test_prediction_on_one_packed_array_and_on_the_longest_names(tmp_path):
    def run(*options):
        return predict(compose(["checkpoint=st_cnn_mnist_r", *options], command="predict"))

    np.savez_compressed(tmp_path / "one.npz", images=np.zeros((28, 28), np.uint8))
    assert len(run(f"input={tmp_path}/one.npz")) == 1
    (tmp_path / "in").mkdir()
    for end in "ab":
        Image.fromarray(drawing(0, 0)).save(tmp_path / "in" / f"{'é' * 124}{end}.png")
    run(f"input={tmp_path}/in", f"straightened={tmp_path}/out")
    assert len(list((tmp_path / "out").glob("é*.png"))) == 2
