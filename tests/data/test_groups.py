from types import SimpleNamespace

import numpy as np
import pytest

from stn.data.splits.groups import choose_groups, named_groups


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_whole_and_classes_in_proportion(seed):
    random = np.random.RandomState(seed)
    sizes = random.randint(1, 20, 300)
    groups = np.repeat(np.arange(300), sizes)
    classes = np.repeat(random.choice(4, 300, p=[0.6, 0.2, 0.15, 0.05]), sizes)
    if seed % 2:  # a patient may have images of several classes
        classes = np.where(random.rand(len(groups)) < 0.3, random.choice(4, len(groups)), classes)
    taken = choose_groups(groups, classes, len(groups) // 5, random)
    assert not set(groups[taken]) & set(groups[~taken])
    wanted = np.bincount(classes) / 5
    assert np.abs(np.bincount(classes[taken], minlength=4) - wanted).max() <= 10  # half a group


def test_each_class_keeps_a_training_group():
    groups, classes = np.repeat(np.arange(5), 10), np.repeat([0, 1, 1, 2, 2], 10)
    taken = choose_groups(groups, classes, 45, np.random.RandomState(0))
    assert np.bincount(classes[~taken]).tolist() == [10, 10, 10]
    assert not choose_groups(classes, classes, 5, np.random.RandomState(0)).any()


def test_brackets_name_the_group():
    names = ["cat/p1_left.png", "dog/p1_right.png", "dog/p2_left.png", "dog/other.png"]
    samples = SimpleNamespace(names=names, groups=None)
    assert named_groups([samples], r"/(p\d)_", needed=True).tolist() == [0, 0, 1, -1]
