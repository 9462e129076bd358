"""Which candidate wins, on segmentations that are known."""

import numpy as np
import pytest
from scipy.special import logit

import whitecap as package
from support.tools import records, save, whitecap
from whitecap.recipes import load_recipe
from whitecap.runtime.checks.filter import Filter, Vocabulary
from whitecap.runtime.checks.segmenters import best_words
from whitecap.runtime.repaint.region import choose_ground

RUGD = package.read_classes("rugd")
SKY, GRASS, TREE, PERSON, SNOW, IGNORE = 7, 3, 4, 17, 25, 0
LABEL = np.full((128, 128), GRASS, np.uint8)
LABEL[:40], LABEL[40:56] = SKY, TREE
SNOWY = np.where(LABEL == GRASS, SNOW, LABEL).astype(np.uint8)


def with_patch(mask, class_id, rows=slice(80, 110), columns=slice(20, 32)):
    changed = mask.copy()
    changed[rows, columns] = class_id
    return changed


@pytest.fixture
def choose(snow_bundle, monkeypatch, tmp_path):
    """Runs the whole pipeline, with the filter seeing `source` and then each of `candidates`."""

    def choose(candidates, source=LABEL, label=LABEL, recipe="snow"):
        views = iter([source, *candidates])
        monkeypatch.setattr(Filter, "word_map", lambda self, *_: self.vocabulary.indices(next(views)))
        dataset = package.Dataset([package.Source("a", label, np.zeros((128, 128, 3), np.uint8))], RUGD)
        (sample,) = package.run(snow_bundle, dataset, tmp_path, steps=1, recipe=recipe)
        assert next(views, None) is None
        return sample, [candidate["reason"] for candidate in records(tmp_path)[0].get("candidates", [])]

    return choose


def test_a_new_person_in_the_region_loses_despite_the_best_overlap(choose):
    patchy = with_patch(SNOWY, GRASS, columns=slice(0, 50))
    _, reasons = choose([with_patch(SNOWY, PERSON), patchy, LABEL, LABEL])
    assert reasons[:2] == ["new obstacle: person (360 pixels)", None]


def test_a_person_who_was_already_there_does_not_count(choose):
    spilling = with_patch(SNOWY, PERSON, slice(78, 112), slice(18, 34))
    sample, reasons = choose([spilling] * 4, source=with_patch(LABEL, PERSON), label=with_patch(LABEL, PERSON))
    assert reasons[0] is None
    assert (sample.mask[80:110, 20:32] == PERSON).all()


def test_someone_whom_the_label_missed_is_ignored_and_hides_no_one_else(choose):
    same = with_patch(SNOWY, PERSON)
    sample, reasons = choose(
        [with_patch(same, PERSON, columns=slice(90, 100)), same, LABEL, LABEL], with_patch(LABEL, PERSON)
    )
    assert reasons[:2] == ["new obstacle: person (300 pixels)", None]
    assert (sample.mask[80:110, 20:32] == IGNORE).all()


def test_a_mostly_bare_region_loses_and_a_bare_patch_in_the_winner_is_ignored(choose):
    bare = with_patch(SNOWY, GRASS, slice(56, 128), slice(0, 96))
    sample, reasons = choose([bare, with_patch(SNOWY, GRASS), bare, bare], recipe={"surface": {"rough_edge": 0}})
    assert reasons[:2] == ["low coverage: snow on 25% of the region", None]
    wanted = with_patch(SNOWY, IGNORE)
    wanted[56:59] = IGNORE  # the blended band
    assert np.array_equal(sample.mask, wanted)


def test_the_best_overlap_wins(choose):
    sample, reasons = choose([with_patch(SNOWY, GRASS, columns=slice(0, width)) for width in (30, 20, 10, 40)])
    assert reasons == ["lower overlap", "lower overlap", None, "lower overlap"]
    assert sample.scores == {"coverage": round(1 - 300 / (72 * 128), 4), "overlap": round(1 - 300 / 128**2, 4)}


def test_more_are_drawn_when_all_lose(choose):
    sample, reasons = choose([LABEL] * 5 + [SNOWY] + [LABEL] * 2)
    assert (sample.status, reasons.index(None)) == ("kept", 5)


def test_when_all_lose_up_to_the_limit_nothing_is_written(choose, tmp_path):
    sample, reasons = choose([LABEL, with_patch(SNOWY, PERSON)] * 6)
    assert (sample.status, sample.reason) == ("rejected", "all 12 candidates lost: low coverage, new obstacle")
    assert len(reasons) == 12
    assert not list(tmp_path.rglob("*.png"))


def test_ground_that_was_not_painted_is_not_called_a_new_obstacle(choose, snow_bundle, monkeypatch, tmp_path):
    rocky = with_patch(LABEL, PERSON)
    sample, _ = choose([rocky] * 12)
    assert sample.reason == "all 12 candidates lost: low coverage"

    save(tmp_path / "data/labels/a.png", LABEL)
    save(tmp_path / "data/images/a.png", np.zeros((128, 128, 3), np.uint8))
    monkeypatch.setattr(Filter, "word_map", lambda self, *_: self.vocabulary.indices(rocky))
    printed = whitecap("run", snow_bundle, tmp_path / "data", "--classes", "rugd", "-o", tmp_path / "out", "--steps", 1)
    assert "Rejected for: low coverage (12).\nLow coverage means that the new surface was not painted" in printed


def test_the_landscape_pass_is_filtered_again(choose):
    among_trees = with_patch(SNOWY, PERSON, slice(42, 54))
    sample, reasons = choose([SNOWY] * 4 + [among_trees, SNOWY], recipe="winter")
    assert reasons[:2] == ["new obstacle: person (144 pixels)", None]
    assert (sample.mask[40:56] == TREE).all()
    assert sample.image[40:56].any()
    assert not sample.image[:40].any()


def test_a_likely_obstacle_beats_a_likelier_surface():
    scores = np.array([[[0.9, 0.9, 0.2]], [[0.6, 0.4, 0.3]]], np.float32)
    assert best_words(logit(scores), obstacles=[1]).tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("obstacles", [[], [0], [3, 200], [*range(254)]])
def test_the_best_word_is_numpys_argmax_also_among_ties(obstacles):
    log_odds = np.random.default_rng(0).normal(-3, 2, (254, 30, 40)).round().astype(np.float32)
    lifted = log_odds.copy()
    lifted[obstacles] += 100 * (log_odds[obstacles] > 0)
    assert np.array_equal(best_words(list(log_odds), obstacles), lifted.argmax(0))


def test_a_fixed_segmenters_unknown_classes_are_obstacles():
    vocabulary = Vocabulary.of(RUGD.ready(), [], fixed=["Snow", "Low_Grass", "background", "moose", "log"])
    assert vocabulary.obstacles == {"moose", "log"}


def test_the_region_is_any_subset_of_the_ground_but_never_a_sliver():
    goose = package.read_classes("goose").ready()
    shares = {"asphalt": 30, "road_marking": 1, "low_grass": 30, "soil": 2, "water": 27, "snow": 10}
    mask = np.repeat([goose.named(name).id for name in shares], list(shares.values())).astype(np.uint8)[None]
    surface = load_recipe("snow").surface
    chosen = {tuple(choose_ground(mask, goose, surface, np.random.default_rng(seed))) for seed in range(200)}
    road = ("asphalt", "road marking")
    subsets = [road, ("low grass",), ("low grass", *road)]
    assert chosen == {tuple(sorted(subset + soil)) for subset in subsets for soil in [(), ("soil",)]}
