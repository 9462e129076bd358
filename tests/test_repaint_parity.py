"""Candidates against diffusers' inpainting pipeline, and the filter's scores against transformers'."""

from unittest import mock

import numpy as np
import pytest
import torch
from scipy.special import expit

import whitecap as package
from support import references
from support.tools import noise_photo, psnr
from whitecap.arrays import Size
from whitecap.bundle.engines import open_networks
from whitecap.bundle.graphs import BEST_WORD
from whitecap.bundle.manifest import Bundle
from whitecap.imaging.tiles import TileGrid
from whitecap.progress import silent
from whitecap.recipes import load_recipe
from whitecap.runtime.checks.filter import Filter
from whitecap.runtime.checks.segmenters import best_words
from whitecap.runtime.diffusion.plans import EXACT
from whitecap.runtime.diffusion.text import TEXT_TOKENIZER, Tokenizer
from whitecap.runtime.pipeline import unwatched
from whitecap.runtime.repaint.inpainting import Inpainting

WINTER = load_recipe("winter")
PHOTO = noise_photo((16, 16)).repeat(8, 0).repeat(8, 1)
REGION = np.add.outer(np.arange(128), np.arange(128) / 2) > 101
NOISE = np.random.default_rng(0).standard_normal((2, 4, 16, 16), np.float32)
PASSES = {"surface": (WINTER.surface, 1.0), "landscape": (WINTER.landscape, 0.75)}


@pytest.fixture(scope="module")
def networks(snow_bundle):
    return open_networks(Bundle.open(snow_bundle), "cpu")


@pytest.fixture(scope="module")
def ours(snow_bundle, networks):
    bundle, tokenizer = Bundle.open(snow_bundle), Tokenizer(snow_bundle / TEXT_TOKENIZER)
    grid = TileGrid.fitting(Size(128, 128), Size(128, 128))
    inpainting, pixels = Inpainting(networks, bundle.manifest.denoiser, PHOTO, REGION, grid), {}
    for name, (section, strength) in PASSES.items():
        ids = map(tokenizer, (section.negative, section.prompt))
        text = np.concatenate([networks("text_encoder", token_ids=one)["text_embedding"] for one in ids])
        schedule = EXACT.schedule(WINTER.sampler, bundle.manifest.noise_schedule)
        steps = schedule.steps[-int(20 * strength) :]
        latents, _ = inpainting.denoise(
            inpainting.noised(NOISE, steps[0]) if strength < 1 else NOISE, text, schedule, steps, unwatched
        )
        pixels[name] = np.clip([inpainting.decode(latent) for latent in latents], -1, 1)
    return pixels


def theirs(pipe, name, region=REGION, strength=None):
    section, usual = PASSES[name]
    noise = torch.from_numpy(NOISE)
    return references.inpaint(pipe, PHOTO, region, noise, section.prompt, section.negative, 20, strength or usual)


@pytest.mark.parametrize("name", PASSES)
def test_a_candidate_is_diffusers_own(ours, snow_models, name):
    assert psnr(ours[name], theirs(references.inpainting_pipeline(snow_models), name), peak=2) >= 60


def test_that_comparison_can_fail(ours, snow_models):
    pipe = references.inpainting_pipeline(snow_models)
    assert psnr(ours["surface"], theirs(pipe, "surface", region=REGION[:, ::-1]), peak=2) < 55
    assert psnr(ours["landscape"], theirs(pipe, "landscape", strength=0.8), peak=2) < 55
    pipe.tokenizer.pad_token = pipe.tokenizer.eos_token  # SD 1.5's padding
    assert psnr(ours["surface"], theirs(pipe, "surface"), peak=2) < 55


def test_a_run_gives_diffusers_candidate_inside_the_region(snow_bundle, snow_models):
    """With no pixel outside the region, there is no edge to blend and no colour shift to measure."""
    grass = package.Source("a", np.full((128, 128), 3, np.uint8), PHOTO)
    (sample,) = package.run(snow_bundle, package.Dataset([grass], package.read_classes("rugd")), filter=False)
    noise, pipe = references.draw(sample.seed, 0, 9, (4, 16, 16)), references.inpainting_pipeline(snow_models)
    (wanted,) = references.inpaint(pipe, PHOTO, grass.mask > 0, noise, WINTER.surface.prompt, WINTER.surface.negative)
    assert psnr(sample.image, ((wanted.transpose(1, 2, 0) + 1) * 127.5).round()) >= 60


def test_a_winter_run_gives_diffusers_landscape_pass(snow_bundle, snow_models):
    """Short of the blended band, and with the correction of the VAE's colour shift off."""
    mask = np.where(np.arange(128)[:, None].repeat(128, 1) < 112, 4, 3).astype(np.uint8)
    dataset = package.Dataset([package.Source("a", mask, PHOTO)], package.read_classes("rugd"))
    with mock.patch.object(Inpainting, "_colour_shift", return_value=0):
        snowy, wintry = (
            next(
                package.run(snow_bundle, dataset, filter=False, recipe={"extends": name, "surface": {"rough_edge": 0}})
            )
            for name in ("snow", "winter")
        )
    noise, pipe, words = (
        references.draw(wintry.seed, 0, 10, (4, 16, 16)),
        references.inpainting_pipeline(snow_models),
        WINTER.landscape,
    )
    (wanted,) = references.inpaint(pipe, snowy.image, mask == 4, noise, words.prompt, words.negative, 20, 0.75)
    assert psnr(wintry.image[:109], ((wanted.transpose(1, 2, 0)[:109] + 1) * 127.5).round()) >= 60


def test_the_filters_scores_are_transformers_own_and_that_can_fail(snow_bundle, snow_models, networks):
    filter = Filter(Bundle.open(snow_bundle), networks, package.read_classes("rugd").ready(), ["dog"])
    filter.segmenter.start(silent)
    words, tile = filter.vocabulary.words, PHOTO[:96, :96]
    assert {"rock bed", "container generic object", "dog"} < set(words)
    assert "void" not in words
    scores, (model, processor) = (
        expit(filter.segmenter.log_odds(tile)),
        references.load_clipseg(snow_models / "filter"),
    )

    def error(tile, words):
        return np.abs(scores - references.clipseg_scores(model, processor, tile, words)).max()

    assert error(tile, words) < 1e-4
    assert error(tile, words[::-1]) > 1e-2
    assert error(tile[..., ::-1].copy(), words) > 1e-2
    processor.image_processor.do_normalize = False
    assert error(tile, words) > 1e-2


def test_the_best_word_on_the_device_is_numpys(snow_bundle, networks):
    filter = Filter(Bundle.open(snow_bundle), networks, package.read_classes("rugd").ready(), ["dog"])
    filter.segmenter.start(silent)
    tile, obstacles = PHOTO[:96, :96], filter.vocabulary.obstacle_indices
    log_odds = np.stack(filter.segmenter.log_odds(tile))
    wanted, found = best_words(log_odds, obstacles), filter.segmenter.best_words(tile, obstacles)
    assert (len(np.unique(wanted)) > 4, wanted.max() >= 16) == (True, True)
    wanted_odds, found_odds = np.take_along_axis(log_odds, np.stack([wanted, found]), 0)
    assert np.abs(found_odds - wanted_odds).max() <= 1 / 1024  # only near ties may go either way
    assert np.isin(found, obstacles)[(log_odds[obstacles] > 0).any(0)].all()
    logits = np.zeros((2, 96, 96), np.float32)
    logits[1, 5, 5] = np.nan
    assert np.isnan(networks(BEST_WORD, logits=logits, is_obstacle=np.zeros(2), position=np.arange(2))["best"][5, 5])
