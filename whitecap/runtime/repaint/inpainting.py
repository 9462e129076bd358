"""Inpaints one region of a photo. Its tiles share one latent, so they agree at every step."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from whitecap.arrays import CELL, Floats, Photo, Region, Size
from whitecap.engines.networks import Networks, Runner
from whitecap.imaging.resize import resize_maps, resize_photo
from whitecap.imaging.tiles import TileGrid, blend, in_cells
from whitecap.runtime.diffusion.denoiser import Denoiser
from whitecap.runtime.diffusion.plans import Schedule
from whitecap.runtime.diffusion.schedulers import Step, guide
from whitecap.runtime.diffusion.vae import decode, encode, to_photo, to_signed
from whitecap.runtime.pipeline import Advance

SHIFT_REACH = 4  # cells over which the VAE's colour shift is averaged
SHIFT_PRIOR = 1e-3  # the weight of the overall shift, which counts where no known cell is near


class Inpainting:
    """What all candidates for one region share is computed here, once."""

    def __init__(
        self, networks: Networks, segments: Sequence[str], photo: Photo, region: Region, grid: TileGrid
    ) -> None:
        self.grid = grid
        self._networks = networks
        self._segments = segments
        self.scaled_source = resize_photo(photo, grid.scaled)
        self._pixels = to_signed(grid.photo(self.scaled_source))
        self._cells = grid.cells(region)
        self._tiles = grid.tiles(self._cells)
        self._windows = [in_cells(tile) for tile in self._tiles]
        self.latent_shape = 4, *self._cells.shape
        self._contexts = _contexts(networks, self._pixels, self._cells, self._tiles)

    def noised(self, noise: Floats, step: Step) -> Floats:
        """The photo's own latent, as noisy as `step` expects it."""
        encoded = [encode(self._networks, self._pixels[(..., *tile)]) for tile in self._tiles]
        return step.alpha * blend(encoded, self._windows, np.zeros_like(noise[0])) + step.sigma * noise

    def denoise(
        self,
        z: Floats,
        text: Floats,
        schedule: Schedule,
        steps: Sequence[Step],
        advance: Advance,
        seeds: Sequence[int] = (),
    ) -> tuple[Floats, Floats]:
        """Takes (candidates, *latent_shape) through `steps`. Also returns the clean latent that they head for.

        `text` is the negative and the positive embedding.
        """
        solver = schedule.solver(seeds)
        text = text[:, None].repeat(len(z), axis=1)
        denoisers = [Denoiser(self._networks, self._segments, schedule.plan) for _ in self._tiles]
        clean = z
        for done, step in enumerate(steps):
            guided = schedule.is_guided(step)
            predictions = []
            for denoiser, window, context in zip(denoisers, self._windows, self._contexts, strict=True):
                stacked = np.concatenate([z[(..., *window)], context[None].repeat(len(z), axis=0)], axis=1)
                eps = denoiser(stacked, text if guided else text[1:], step)
                predictions.append(guide(eps[0], eps[1], schedule.w) if guided else eps[0])
                advance((done + len(predictions) / len(denoisers)) / len(steps))
            prediction = blend(predictions, self._windows, np.zeros_like(z))
            clean = solver.clean(z, prediction, step)
            z = solver.advance(z, prediction, step)
        return z, clean

    def decode(self, latent: Floats, small: bool = False) -> Floats:
        """One candidate's pixels on the grid, as the decoder gives them."""
        pieces = [decode(self._networks, latent[(..., *window)], small) for window in self._windows]
        return blend(pieces, self._tiles, self._pixels)

    def photo(self, latent: Floats, small: bool = False) -> Photo:
        """One candidate at the photo's size. Only its region is meant to be used."""
        return resize_photo(self.scaled_photo(latent, small), self.grid.original)

    def scaled_photo(self, latent: Floats, small: bool = False) -> Photo:
        pixels = self.decode(latent, small)
        return self.grid.cropped(to_photo(pixels + self._colour_shift(pixels)))

    def _colour_shift(self, pixels: Floats) -> Floats:
        """How far the VAE moved the pixels outside the region, carried smoothly into it."""
        known = np.zeros_like(self._cells)
        for window in self._windows:
            known[window] = ~self._cells[window]
        if not known.any():
            return np.zeros_like(pixels)
        height, width = known.shape
        error = (self._pixels - pixels).reshape(3, height, CELL, -1).mean(2).reshape(3, height, width, CELL).mean(3)
        weight = known.astype(np.float32)
        overall = error[:, known].mean(1)[:, None, None]
        near = ndimage.gaussian_filter(error * weight, (0, SHIFT_REACH, SHIFT_REACH))
        shift = (near + SHIFT_PRIOR * overall) / (ndimage.gaussian_filter(weight, SHIFT_REACH) + SHIFT_PRIOR)
        return resize_maps(shift, Size(CELL * width, CELL * height))


def tile_contexts(run: Runner, photo: Photo, region: Region, grid: TileGrid) -> list[Floats]:
    """What the inpainter is given beside each tile's latent."""
    cells = grid.cells(region)
    return _contexts(run, to_signed(grid.photo(resize_photo(photo, grid.scaled))), cells, grid.tiles(cells))


def _contexts(run: Runner, pixels: Floats, cells: Region, tiles: Sequence[tuple[slice, slice]]) -> list[Floats]:
    """(5, h, w) each: the region's cells, and the latent of the photo without them."""
    masked = pixels * ~cells.repeat(CELL, 0).repeat(CELL, 1)
    return [
        np.concatenate([cells[in_cells(tile)][None].astype(np.float32), encode(run, masked[(..., *tile)])])
        for tile in tiles
    ]
