import numpy as np
import pytest
from PIL import Image
from scipy import stats

import whitecap as package
from support.tools import seascape
from whitecap.evaluation.classical import random_crop
from whitecap.evaluation.marine_metrics import MarineCounts, MarineTruth, marine_measures, recall_at
from whitecap.evaluation.pairs import Pair
from whitecap.evaluation.result import verdict_on
from whitecap.evaluation.scoring import EQUAL_ALARMS, Counts, Scorer, estimates
from whitecap.evaluation.statistics import Estimate


def test_marine_metrics_on_a_scene_with_known_answers():
    truth = np.ones((100, 200), int)
    truth[:30], truth[30:40] = 2, 0
    found = np.roll(truth, 3, axis=0)
    for left, seen_columns in [(10, 10), (40, 5), (70, 4)]:  # seen whole, half and under half
        truth[60:70, left : left + 10], found[60:70, left : left + seen_columns] = 0, 0
    truth[80:83, 100:103] = 0  # too small to count
    found[80:86, 120:126] = found[80:86, 140:146] = found[80:83, 160:163] = 0  # two false alarms, and a speck
    counts = MarineTruth(truth == 1, truth == 0).counts(found == 1, np.where(found == 0, 1.5, -9))
    wanted = [3, 50, 200 / 3, 400 / 7, 2, np.nan, 200 / 3, np.nan]
    assert list(marine_measures(counts, 1).values()) == pytest.approx(wanted, nan_ok=True)
    assert counts.false_alarms.tolist() == [0, 0, 0, 2, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(("allowed", "recall"), [(8, 50), (6, 45), (12, 55), (0.5, 5), (0, 0), (99, 90)])
def test_recall_at_so_many_false_alarms(allowed, recall):
    found = np.arange(1.0, 10)[:, None]
    alarms = np.array([1.0, 2, 3, 4, 8, 16, 20, 10, 5])  # at last they merge with obstacles
    assert recall_at(MarineCounts(np.array([10.0]), found, alarms, np.zeros(2)), allowed) == pytest.approx(recall)


def test_the_interval_is_students():
    values = [1.0, 2.5, 2.0, 4.0]
    estimate = Estimate.of([*values, np.nan])
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.mean - estimate.margin, estimate.mean + estimate.margin) == pytest.approx(wanted)


def test_intervals_cover_sequences_and_seeds_and_changes_are_paired():
    def counts(ious):
        return Counts(np.array([[[iou, 100 - iou], [0, 0]] for iou in np.repeat(ious, 5)]), None)

    table = package.read_classes("lars").ready()
    blank = Image.new("L", (4, 4))
    scorer = Scorer([Pair(blank, blank)], table.classes[:2], ["water"])
    ious, sequences = np.random.default_rng(0).uniform(40, 80, 12), np.arange(12).repeat(5)
    arms = {"a": [counts(ious)] * 3, "b": [counts(ious + gain) for gain in (1, 2, 3)]}
    results, changes = estimates(scorer, arms, sequences)
    assert results["a"]["mIoU"] == pytest.approx(Estimate.of(ious), rel=0.1)
    assert changes["b"]["mIoU"] == pytest.approx(Estimate.of([1, 2, 3]))


@pytest.mark.parametrize(
    ("miou", "recall", "alarms", "finding"),
    [
        (5, 0, 0, "out helps ("),
        (5, -9, -2, "more obstacles are missed"),
        (5, 0, 2, "with more false alarms"),
        (0.5, 0.5, 0, "no clear difference"),
        (0, 5, 0, "helps to find obstacles"),
        (-3, 5, 0, "does harm"),
    ],
)
def test_the_verdict_counts_only_clear_changes(miou, recall, alarms, finding):
    means = {"mIoU": miou, "obstacle recall": recall, EQUAL_ALARMS: recall, "false alarms in a frame": alarms}
    assert finding in verdict_on("+ out", {name: Estimate(mean, 1) for name, mean in means.items()})


def test_data_is_not_said_to_help_while_its_recall_is_in_doubt():
    assert "cannot tell" in verdict_on("+ out", {"mIoU": Estimate(7, 1), "obstacle recall": Estimate(-10, 23)})


@pytest.mark.parametrize("seed", range(6))
def test_classical_augmentation_moves_the_label_with_the_photo(seed):
    mask = seascape(256, 192)
    pair = Pair(Image.fromarray(np.uint8(255 * np.eye(3))[mask]), Image.fromarray(mask))
    picture, label = map(np.asarray, random_crop(pair, 640, np.random.default_rng(seed)))
    assert (picture.argmax(2) == label)[label != 255].mean() > 0.98
    assert not np.array_equal(label, mask)
