"""The candidates for one photo: painted, judged, and the best of them finished."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.bundle.manifest import Manifest
from whitecap.datasets.records import Record
from whitecap.engines.networks import Networks
from whitecap.imaging.blending import BlendMask
from whitecap.recipes.schema import RepaintRecipe
from whitecap.runtime.diffusion.noise import NoiseStream, normal
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.vae import SMALL_DECODER
from whitecap.runtime.pipeline import Pace, Request
from whitecap.runtime.repaint.inpainting import Inpainting
from whitecap.runtime.repaint.jury import Jury
from whitecap.runtime.repaint.scoring import Verdict


@dataclass(frozen=True)
class Studio:
    """What all photos of a run share."""

    networks: Networks
    manifest: Manifest
    recipe: RepaintRecipe
    texts: list[Floats]  # the negative and positive embedding of each pass
    jury: Jury


@dataclass(frozen=True)
class Job:
    task: Request
    photo: Photo
    ground: list[str]
    blend_mask: BlendMask
    vegetation: Region  # empty without a landscape pass
    tile: Size


@dataclass
class Candidate:
    index: int
    latent: Floats
    image: Photo
    verdict: Verdict

    def record(self, winner: "Candidate | None") -> Record:
        reason = None if self is winner else self.verdict.fault or "lower overlap"
        return {"index": self.index, **self.verdict.scores, "reason": reason}


class Contest:
    def __init__(self, studio: Studio, job: Job, schedule: Schedule) -> None:
        self.candidates: list[Candidate] = []
        self._studio, self._job, self._schedule = studio, job, schedule
        self._inpainting = Inpainting(studio.networks, studio.manifest, job.photo, job.blend_mask.region, job.tile)
        scale = self._inpainting.grid.scale
        self._trial = studio.jury.trial(job.task.mask, job.photo, job.blend_mask.region, job.vegetation, scale)
        self._at_once = studio.recipe.surface.candidates if studio.jury.judges else 1  # or the first would win
        # All candidates take the early steps. Only one that leads takes the late ones.
        judged_at = (
            max(round(schedule.plan.preview * len(schedule.steps)), 1) if self._at_once > 1 else len(schedule.steps)
        )
        self._early, self._late = schedule.steps[:judged_at], schedule.steps[judged_at:]

    def hold(self, pace: Pace) -> Candidate | None:
        most, early = self._studio.recipe.surface.max_candidates, self._at_once * len(self._early)
        share = early / (early + len(self._late) + len(self._schedule.steps) * self._job.vegetation.any())
        for first in range(0, most, self._at_once):
            self.candidates += self._entries(range(first, min(first + self._at_once, most)), pace.part(0, share))
            sound = [candidate for candidate in self.candidates if candidate.verdict.fault is None]
            for best in sorted(sound, key=lambda candidate: -candidate.verdict.scores.get("overlap", 0)):
                self._finish(best, pace.part(share, 1 - share))
                if best.verdict.fault is None:
                    return best
            if not pace.may_retry():
                break
            pace = pace.part(1, 0)
        return None

    def _entries(self, indices: range, pace: Pace) -> Iterator[Candidate]:
        inpainting, size, text = self._inpainting, self._schedule.batch_size, self._studio.texts[0]
        small = self._schedule.plan.small_decoder or (
            bool(self._late) and SMALL_DECODER in self._studio.networks.graphs
        )
        for done in range(0, len(indices), size):
            batch, part = indices[done : done + size], pace.part(done, len(indices[done : done + size]), len(indices))
            noise = np.stack(
                [normal(self._job.task.seed, i, NoiseStream.CANDIDATE, inpainting.latent_shape) for i in batch]
            )
            latents, cleans = inpainting.denoise(noise, text, self._schedule, self._early, part)
            for index, latent, clean in zip(batch, latents, cleans, strict=True):
                yield Candidate(index, latent, *self._judged(clean if self._late else latent, small))
                part.advance(1)

    def _judged(self, latent: Floats, small: bool) -> tuple[Photo, Verdict]:
        image = self._job.blend_mask.paste(self._job.photo, self._inpainting.photo(latent, small))
        return image, self._trial.filtered(image, self._job.blend_mask.region)

    def _finish(self, candidate: Candidate, pace: Pace) -> None:
        """Whatever changes the picture has it filtered again."""
        job, schedule = self._job, self._schedule
        if self._late:
            (latent,), _ = self._inpainting.denoise(
                candidate.latent[None], self._studio.texts[0], schedule, self._late, pace
            )
            candidate.image, candidate.verdict = self._judged(latent, schedule.plan.small_decoder)
        if job.vegetation.any() and candidate.verdict.fault is None:
            candidate.image = self._landscape(candidate, pace)
            candidate.verdict = self._trial.filtered(candidate.image, job.blend_mask.region | job.vegetation)
        candidate.verdict = self._trial.checked(candidate.image, candidate.verdict)

    def _landscape(self, candidate: Candidate, pace: Pace) -> Photo:
        studio, job, schedule = self._studio, self._job, self._schedule
        assert studio.recipe.landscape is not None
        inpainting = Inpainting(studio.networks, studio.manifest, candidate.image, job.vegetation, job.tile)
        steps = schedule.steps[-max(int(len(schedule.steps) * studio.recipe.landscape.strength), 1) :]
        z = normal(job.task.seed, candidate.index, NoiseStream.LANDSCAPE, inpainting.latent_shape)[None]
        if studio.recipe.landscape.strength < 1:
            z = inpainting.noised(z, steps[0])
        (latent,), _ = inpainting.denoise(z, studio.texts[1], schedule, steps, pace)
        painted = inpainting.photo(latent, schedule.plan.small_decoder)
        return BlendMask(job.vegetation, studio.recipe.surface.blend).paste(candidate.image, painted)
