"""Inpaints one region of a photo. Its tiles share one latent, so they agree at every step."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from whitecap.arrays import CELL, Floats, Photo, Region, Size, enlarged, resize_photo
from whitecap.bundle.manifest import Manifest
from whitecap.engines.networks import Networks
from whitecap.imaging.tiles import TileGrid, blend, in_cells
from whitecap.runtime.diffusion.denoiser import Denoiser
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.schedulers import Step, guide
from whitecap.runtime.diffusion.vae import decode, encode, to_photo, to_signed
from whitecap.runtime.pipeline import Pace

SHIFT_REACH = 4  # cells over which the VAE's colour shift is averaged


class Inpainting:
    """What all candidates for one region share is computed here, once."""

    def __init__(self, networks: Networks, manifest: Manifest, photo: Photo, region: Region, tile: Size) -> None:
        self._networks, self._manifest = networks, manifest
        self.grid = TileGrid.fitting(Size.of(photo), tile)
        self._pixels, self._cells = to_signed(self.grid.photo(photo)), self.grid.cells(region)
        self._tiles = self.grid.tiles(self._cells)
        self._windows = [in_cells(tile) for tile in self._tiles]
        self.latent_shape = 4, *self._cells.shape
        masked = self._pixels * ~self._cells.repeat(CELL, 0).repeat(CELL, 1)
        self._contexts = [
            np.concatenate([self._cells[window][None].astype(np.float32), encode(networks, masked[(..., *tile)])])
            for tile, window in zip(self._tiles, self._windows, strict=True)
        ]

    def noised(self, noise: Floats, step: Step) -> Floats:
        """The photo's own latent, as noisy as `step` expects it."""
        encoded = [encode(self._networks, self._pixels[(..., *tile)]) for tile in self._tiles]
        return step.alpha * blend(encoded, self._windows, np.zeros_like(noise[0])) + step.sigma * noise

    def denoise(
        self, z: Floats, text: Floats, schedule: Schedule, steps: Sequence[Step], pace: Pace
    ) -> tuple[Floats, Floats]:
        """Takes (candidates, *latent_shape) through `steps`. Also returns the clean latent that they head for.

        `text` is the negative and the positive embedding.
        """
        solver, clean, text = schedule.solver(), z, text[:, None].repeat(len(z), axis=1)
        denoisers = [
            Denoiser(self._networks, self._manifest.denoiser, schedule.plan, interleaved=len(self._tiles) > 1)
            for _ in self._tiles
        ]
        for done, step in enumerate(steps):
            predictions, guided = [], schedule.is_guided(step)
            for denoiser, window, context in zip(denoisers, self._windows, self._contexts, strict=True):
                stacked = np.concatenate([z[(..., *window)], context[None].repeat(len(z), axis=0)], axis=1)
                eps = denoiser(stacked, text if guided else text[1:], step)
                predictions.append(guide(eps[0], eps[1], schedule.w) if guided else eps[0])
                pace.part(done, 1, len(steps)).advance(len(predictions) / len(denoisers))
            prediction = blend(predictions, self._windows, np.zeros_like(z))
            z, clean = solver.advance(z, prediction, step), solver.clean(z, prediction, step)
        return z, clean

    def decode(self, latent: Floats, small: bool = False) -> Floats:
        """One candidate's pixels on the canvas, as the decoder gives them."""
        pieces = [decode(self._networks, latent[(..., *window)], small) for window in self._windows]
        return blend(pieces, self._tiles, self._pixels)

    def photo(self, latent: Floats, small: bool = False) -> Photo:
        """One candidate at the photo's size. Only its region is meant to be used."""
        pixels = self.decode(latent, small)
        corrected = to_photo(pixels + self._colour_shift(pixels))
        return resize_photo(self.grid.cropped(corrected), self.grid.original)

    def _colour_shift(self, pixels: Floats) -> Floats:
        """How far the VAE moved the pixels outside the region, carried smoothly into it."""
        known = np.zeros_like(self._cells)
        for window in self._windows:
            known[window] = ~self._cells[window]
        if not known.any():
            return np.zeros_like(pixels)
        height, width = known.shape
        error = (self._pixels - pixels).reshape(3, height, CELL, -1).mean(2).reshape(3, height, width, CELL).mean(3)
        weight, overall, prior = known.astype(np.float32), error[:, known].mean(1)[:, None, None], 1e-3
        near = ndimage.gaussian_filter(error * weight, (0, SHIFT_REACH, SHIFT_REACH))
        shift = (near + prior * overall) / (ndimage.gaussian_filter(weight, SHIFT_REACH) + prior)
        return enlarged(shift, Size(CELL * width, CELL * height))
