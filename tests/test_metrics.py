import numpy as np
import pytest
from PIL import Image
from scipy import stats

from support.tools import seascape
from whitecap.evaluation.classical import augmented
from whitecap.evaluation.marine_metrics import MarineTally
from whitecap.evaluation.statistics import Estimate


def test_marine_metrics_on_a_scene_with_known_answers():
    truth = np.ones((100, 200), int)
    truth[:30], truth[30:40] = 2, 0
    found = np.roll(truth, 3, axis=0)
    for left, seen_columns in [(10, 10), (40, 5), (70, 4)]:  # seen whole, half and under half
        truth[60:70, left : left + 10], found[60:70, left : left + seen_columns] = 0, 0
    truth[80:83, 100:103] = 0  # too small to count
    found[80:86, 120:126] = found[80:86, 140:146] = found[80:83, 160:163] = 0  # two false alarms, and a speck
    tally = MarineTally()
    tally.add(truth == 1, truth == 0, found == 1, found == 0)
    assert list(tally.metrics().values()) == pytest.approx([3, 50, 200 / 3, 400 / 7])


def test_the_interval_is_students():
    values = [1.0, 2.5, 2.0, 4.0]
    estimate = Estimate.of([*values, np.nan])
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.mean - estimate.margin, estimate.mean + estimate.margin) == pytest.approx(wanted)


@pytest.mark.parametrize("seed", range(6))
def test_classical_augmentation_moves_the_label_with_the_photo(seed):
    mask = seascape(256, 192)
    picture, label = augmented(Image.fromarray(np.uint8(255 * np.eye(3))[mask]), mask, 255, np.random.default_rng(seed))
    assert (np.asarray(picture).argmax(2) == label)[label != 255].mean() > 0.98
    assert not np.array_equal(label, mask)
