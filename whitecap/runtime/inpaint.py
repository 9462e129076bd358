"""Inpaints one region of a photo. Its tiles share one latent, so they agree at every step."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from whitecap.arrays import CELL, Floats, Photo, Region, Size, resize_photo
from whitecap.bundle import Manifest
from whitecap.engines.networks import Runner
from whitecap.recipes.schema import Sampler
from whitecap.runtime.autoencoder import decode, encode, to_photo, to_signed
from whitecap.runtime.denoiser import Denoiser
from whitecap.runtime.method import Advance
from whitecap.runtime.schedulers import Solver, guide, schedule
from whitecap.runtime.tiles import Canvas, blend, in_cells

SHIFT_REACH = 4  # cells over which the VAE's colour shift is averaged


class Inpainting:
    """What all candidates for one region share is computed here, once."""

    def __init__(self, run: Runner, manifest: Manifest, photo: Photo, region: Region, tile: Size) -> None:
        self._run, self._manifest = run, manifest
        self.canvas = Canvas.fitting(Size.of(photo), tile)
        self._pixels, self._cells = to_signed(self.canvas.photo(photo)), self.canvas.cells(region)
        self._tiles = self.canvas.tiles(self._cells)
        self._windows = [in_cells(tile) for tile in self._tiles]
        self.latent_shape = 4, *self._cells.shape
        masked = self._pixels * ~self._cells.repeat(CELL, 0).repeat(CELL, 1)
        self._contexts = [
            np.concatenate([self._cells[window][None].astype(np.float32), encode(run, masked[(..., *tile)])])
            for tile, window in zip(self._tiles, self._windows, strict=True)
        ]

    def denoise(self, noise: Floats, text: Floats, sampler: Sampler, strength: float, advance: Advance) -> Floats:
        """`noise` is (candidates, *latent_shape), and `text` the negative and positive embedding."""
        steps = schedule(self._manifest.noise_schedule, sampler.solver, sampler.steps)
        steps, z = steps[-max(int(len(steps) * strength), 1) :], noise
        if strength < 1:
            encoded = [encode(self._run, self._pixels[(..., *tile)]) for tile in self._tiles]
            z = steps[0].alpha * blend(encoded, self._windows, np.zeros_like(noise[0])) + steps[0].sigma * noise
        solver = Solver(self._manifest.noise_schedule, sampler.solver)
        denoiser, text = Denoiser(self._run, self._manifest.denoiser), text[:, None].repeat(len(z), axis=1)
        for done, step in enumerate(steps, 1):
            predictions = []
            for window, context in zip(self._windows, self._contexts, strict=True):
                stacked = np.concatenate([z[(..., *window)], context[None].repeat(len(z), axis=0)], axis=1)
                negative, positive = denoiser(stacked, text, step)
                predictions.append(guide(negative, positive, sampler.guidance))
            z = solver.advance(z, blend(predictions, self._windows, np.zeros_like(z)), step)
            advance(done / len(steps))
        return z

    def decode(self, latent: Floats) -> Floats:
        """One candidate's pixels on the canvas, as the VAE gives them."""
        pieces: Sequence[Floats] = [decode(self._run, latent[(..., *window)]) for window in self._windows]
        return blend(pieces, self._tiles, self._pixels)

    def photo(self, latent: Floats) -> Photo:
        """One candidate at the photo's size. Only its region is meant to be used."""
        pixels = self.decode(latent)
        corrected = to_photo(pixels + self._colour_shift(pixels))
        return resize_photo(self.canvas.cropped(corrected), self.canvas.original)

    def _colour_shift(self, pixels: Floats) -> Floats:
        """How far the VAE moved the pixels outside the region, carried smoothly into it."""
        known = np.zeros_like(self._cells)
        for window in self._windows:
            known[window] = ~self._cells[window]
        if not known.any():
            return np.zeros_like(pixels)
        height, width = known.shape
        error = (self._pixels - pixels).reshape(3, height, CELL, width, CELL).mean(axis=(2, 4))
        weight, overall, prior = known.astype(np.float32), error[:, known].mean(1)[:, None, None], 1e-3
        near = ndimage.gaussian_filter(error * weight, (0, SHIFT_REACH, SHIFT_REACH))
        shift = (near + prior * overall) / (ndimage.gaussian_filter(weight, SHIFT_REACH) + prior)
        return ndimage.uniform_filter(shift.repeat(CELL, 1).repeat(CELL, 2), (1, CELL, CELL))
