"""Plans do the work that they say, and `tune` lets through only those that are shown to be as good."""

import shutil
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import whitecap as package
from support import references
from support.tools import marine_dataset, noise_photo, psnr, read, records, refusal, whitecap
from whitecap.arrays import Size
from whitecap.bundle.manifest import Bundle
from whitecap.engines import networks
from whitecap.engines.networks import Networks
from whitecap.engines.onnx_runtime import OnnxRuntimeEngine
from whitecap.evaluation.plan_measurements import MARGINS, Measurer, PlanMeasurements
from whitecap.imaging.resize import resize_photo
from whitecap.progress import silent
from whitecap.recipes import STARTERS
from whitecap.runtime.diffusion.denoiser import Denoiser
from whitecap.runtime.diffusion.plans import EXACT, PLANS, Plan, plan_named
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.settings import Settings

RUGD = package.read_classes("rugd")


@pytest.fixture
def calls(monkeypatch):
    """Rows computed, by graph."""
    rows, call = Counter(), Networks.__call__

    def counting(self, name, **given):
        rows[name] += len(given["text"]) if "text" in self.graphs[name].inputs else 1
        return call(self, name, **given)

    monkeypatch.setattr(Networks, "__call__", counting)
    return rows


@pytest.mark.parametrize(
    ("plan", "deep", "last", "decoder"),
    [
        ("exact", 54, 54, "vae_decoder"),
        ("estimated", 40, 40, "vae_decoder"),
        ("reuse", 20, 40, "vae_decoder"),
        ("steps-10", 3 * 2 + 2, 6 * 2 + 4, "vae_decoder"),
        ("steps-10+small+pooled+int8", 8, 16, "vae_small_decoder"),
        ("small-4", 4, 4, "vae_small_decoder"),
    ],
)
def test_a_plan_makes_the_calls_that_it_promises(marine_bundle, tmp_path, calls, plan, deep, last, decoder):
    (sample,) = package.run(marine_bundle, marine_dataset(tmp_path, 1), size="128x64", filter=False, plan=plan)
    assert (calls["control"], calls["unet_down"], calls["unet_last"]) == (deep, deep, last)
    assert (calls["condition_encoder"], calls[decoder], sample.plan) == (1, 1, plan)


def test_add_ons_have_one_spelling_and_a_typo_gets_a_hint(marine_bundle, tmp_path):
    assert plan_named("small-10+int8 + pooled+small+int8") == plan_named("small-10+pooled+int8")
    run = "run", marine_bundle, marine_dataset(tmp_path), "-o", tmp_path / "out", "--plan"
    assert "Did you mean 'pooled'" in refusal(*run, "steps-10+pool")
    assert "no plan ''" in refusal(*run, "+int8")


def test_a_graph_is_freed_before_its_other_precision_is_loaded(marine_bundle, tmp_path, monkeypatch):
    load, alive, labels = OnnxRuntimeEngine.load, weakref.WeakValueDictionary(), []

    def loading(self, graph):
        assert graph.name not in alive
        labels.append(graph.label)
        alive[graph.name] = network = load(self, graph)
        return network

    monkeypatch.setattr(OnnxRuntimeEngine, "load", loading)
    maker = SampleMaker(
        Bundle.open(marine_bundle), package.Dataset.open(marine_dataset(tmp_path)), Settings(filter=False)
    )
    for plan in ("exact", "reuse+int8", "steps-10+int8", "exact"):
        maker.start(plan_named(plan), 1, silent)
    assert [labels.count(label) for label in ("unet_up", "unet_up.int8", "vae_decoder")] == [2, 1, 1]


def test_the_free_estimate_of_cod_is_near_the_probes(marine_bundle, tmp_path):
    probed, estimated = (
        next(package.run(marine_bundle, marine_dataset(tmp_path, 1), size="128x64", filter=False, plan=plan))
        for plan in ("exact", "estimated")
    )
    assert estimated.details["cod"][0] == pytest.approx(probed.details["cod"][0], rel=0.5)
    assert psnr(estimated.image, probed.image) > 35


def meadow(width):
    return package.Dataset([package.Source("a", np.full((128, width), 3, np.uint8), noise_photo((128, width)))], RUGD)


def test_reuse_is_exact_where_the_inputs_stand_still(snow_bundle, monkeypatch):
    """Also for tiles that take turns, each of which must get its own features back."""
    call, firsts, outputs = Denoiser.__call__, {}, {}

    def standing_still(self, *given):
        outputs.setdefault(self, []).append(call(self, *firsts.setdefault(self, given)))
        return outputs[self][-1]

    monkeypatch.setattr(Denoiser, "__call__", standing_still)
    next(package.run(snow_bundle, meadow(600), filter=False, steps=2, plan="reuse"))
    assert len(outputs) == 3
    assert all(np.array_equal(full, reusing) for full, reusing in outputs.values())


def test_only_a_leading_candidate_is_finished_and_it_is_filtered_again(own_filter_bundle, calls):
    (sample,) = package.run(own_filter_bundle, meadow(128), steps=10, plan=Plan(name="previews", preview=0.2))
    assert sample.status == "kept"
    assert (calls["unet_down"], calls["filter"]) == (2 * (4 * 2 + 8), 1 + 4 + 1)


def trials(plan, changes, spread=0.002, sources=20):
    rng, made = np.random.default_rng(len(changes)), PlanMeasurements(plan, seconds=1, kept=1)
    for source in range(sources):
        made.measures[str(source)].append(
            {name: 0.5 + changes.get(name, 0) + rng.normal(0, spread) for name in MARGINS}
        )
    return made


@pytest.mark.parametrize(
    ("changes", "options", "outcome", "limiting"),
    [
        ({"agreement": -0.005, "object recall": -0.015, "diversity": -0.02, "distance": 0.045}, {}, "passed", None),
        ({"agreement": 0.1, "distance": -0.2}, {}, "passed", None),
        ({"agreement": -0.015}, {}, "failed", "agreement"),
        ({"object recall": -0.025}, {}, "failed", "object recall"),
        ({"diversity": -0.03}, {}, "failed", "diversity"),
        ({"distance": 0.055}, {}, "failed", "distance"),
        ({"agreement": 0}, {"spread": 0.05}, "too few samples", "agreement"),
        ({"agreement": 0}, {"sources": 7}, "too few samples", "agreement"),
    ],
)
def test_the_margins(changes, options, outcome, limiting):
    result = trials(PLANS["reuse"], changes, **options).against(trials(EXACT, {}))
    assert (result.outcome, result.limiting) == (outcome, limiting)


def blurred(image):
    return ndimage.gaussian_filter(image, (2, 2, 0))


def without_small_objects(image):
    image[150:166, 120:140] = image[150:166, 90:110]
    return image


@pytest.mark.parametrize(
    ("spoil", "measure"), [(blurred, "distance"), (without_small_objects, "object recall"), (None, "diversity")]
)
def test_tune_turns_down_blur_lost_small_objects_and_sameness(starter_bundle, real_pairs, monkeypatch, spoil, measure):
    """The "generator" gives each real photo, with a small boat, in one of two lights."""
    make, photos = SampleMaker.make, {source.name: source.photo for source in package.Dataset.open(real_pairs).sources}

    def drawing(self, inputs, plan, *rest):
        (sample,) = make(self, inputs, Plan(name=plan.name, steps=1), *rest)
        image, mask = resize_photo(read(photos[sample.source]), Size(256, 192)).copy(), sample.mask.copy()
        image[150:166, 120:140], mask[150:166, 120:140] = (200, 40, 30), 0
        if sample.variant and (plan == EXACT or spoil):
            image = image // np.uint8([2, 2, 1])
        return [replace(sample, image=spoil(image) if spoil and plan != EXACT else image, mask=mask)]

    monkeypatch.setattr(SampleMaker, "make", drawing)
    tuning = package.tune(starter_bundle, real_pairs, plans=[Plan(name="spoilt")], steps=19)
    change, margin = tuning.results[1].changes[measure]
    assert (tuning.results[1].outcome, tuning.plan) == ("failed", EXACT)
    assert abs(change) - margin > MARGINS[measure]


@pytest.fixture
def scripted(monkeypatch):
    """Later plans are faster, and so are add-ons. Some are worse, and one only on the fresh seeds."""
    makers = {}

    def measure(self, maker, made, source, seed):
        base, *add_ons = made.plan.name.split("+")
        is_worse = base in ("small-10", "steps-4", "small-4") or "pooled" in add_ons
        is_worse |= seed > 1000 and add_ons == ["small", "int8"]
        made.measures[source.name].append(dict.fromkeys(MARGINS, 0.4 if is_worse else 0.5))
        if base == "steps-6":  # never settled
            made.measures[source.name][-1]["agreement"] += 0.3 * (-1) ** made.rounds
        made.making.append(20 - list(PLANS).index(base) - 0.1 * len("".join(add_ons)))
        made.rounds, made.kept, made.seconds = made.rounds + 1, made.kept + 1, sum(made.making)
        makers[made.plan.name] = maker

    monkeypatch.setattr(Measurer, "measure", measure)
    return makers


def test_a_confirmed_plan_becomes_the_default_for_its_recipe_alone(starter_bundle, real_pairs, tmp_path, scripted):
    printed = whitecap("tune", starter_bundle, real_pairs, "--steps", 3)
    lines = {line.split()[0]: line for line in printed.splitlines()}
    assert ("failed" in lines["small-4"], "failed" in lines["steps-3+small+pooled+int8"]) == (True, True)
    assert "not confirmed" in lines["steps-3+small+int8"]
    assert lines["steps-6"].endswith("slower")
    for steps, plan in ((3, "steps-3+small"), (2, "exact")):
        whitecap("run", starter_bundle, real_pairs, "-o", tmp_path / plan, "--steps", steps, "--limit", 1)
        assert records(tmp_path / plan)[0]["plan"] == plan


def test_tune_goes_on_without_an_int8_that_fails_its_proof(starter_bundle, real_pairs, scripted, monkeypatch):
    monkeypatch.setitem(networks.TOLERANCE, "int8", 1e-4)
    assert "+int8 was not tried: it does not work here" in whitecap("tune", starter_bundle, real_pairs, "--steps", 4)
    assert [name for name in scripted if name.endswith("pooled")] == ["steps-3+small+pooled", "steps-3+pooled"]
    assert not any("int8" in name for name in scripted)


def test_exact_can_come_from_a_baseline_bundle(starter_bundle, marine_bundle, real_pairs, tmp_path, scripted):
    other = shutil.copytree(starter_bundle, tmp_path / "other")
    whitecap("tune", starter_bundle, real_pairs, "--steps", 6, "--plan", "reuse", "--baseline", other)
    assert {name: maker.bundle.folder for name, maker in scripted.items()} == {"exact": other, "reuse": starter_bundle}
    assert "unet_up" not in scripted["exact"].networks._loaded
    assert "recipe's sizes" in refusal("tune", starter_bundle, real_pairs, "--baseline", marine_bundle)


def test_the_starters_lora_takes_four_steps_to_where_twenty_went():
    folders, condition = (
        (STARTERS / "marine", STARTERS / "marine-controlnet"),
        Image.new("RGB", (256, 192), (9, 7, 230)),
    )
    condition.paste((6, 230, 230), (0, 0, 256, 90))
    pipe = references.controlnet_pipeline(*folders)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, timestep_spacing="trailing")

    def pictures(steps, guidance):
        latents = torch.cat([references.draw(seed, 0, 0, (4, 24, 32)) for seed in range(4)])
        options = {"num_inference_steps": steps, "guidance_scale": guidance, "num_images_per_prompt": 4}
        return pipe("This image contains water and sky.", condition, latents=latents, **options).images

    wanted, without = pictures(20, 1.5), pictures(4, 1)
    pipe.load_lora_weights(STARTERS / "marine-few-steps")
    gains = np.subtract([*map(psnr, pictures(4, 1), wanted)], [*map(psnr, without, wanted)])
    assert (gains.min() > 0, gains.mean() > 4) == (True, True)


def test_tune_says_when_its_time_was_too_short_to_tell(starter_bundle, real_pairs):
    assert "too few to tell" in whitecap("tune", starter_bundle, real_pairs, "--steps", 5, "--time-limit", "1s")


def test_what_tune_and_plans_need(marine_bundle, own_filter_bundle, data, tmp_path):
    assert "a bundle with a checker" in refusal("tune", marine_bundle, marine_dataset(tmp_path))
    assert "needs a small decoder" in refusal(
        "run", own_filter_bundle, data / "rugd", "-o", tmp_path / "out", "--plan", "small-4"
    )
