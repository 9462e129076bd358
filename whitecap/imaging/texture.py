"""Statistics of a region's look that hold no shape: wide medians, and noise with the region's spectrum."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from whitecap.arrays import Floats, Region, Size
from whitecap.imaging.fields import local_means
from whitecap.imaging.regions import used_rows
from whitecap.imaging.resize import resize_maps

GRID = Size(64, 36)  # cells that span a picture
WINDOW = Size(21, 9)  # cells. A thing that fills under half of the known ones cannot become the median
LEAST_KNOWN = 1 / 3  # of a window
BANDS = 5  # of rows, each with a spectrum of its own, as waves look smaller towards the horizon


def wide_medians(planes: Floats, known: Region) -> Floats:
    """Of the known pixels, on GRID. They are carried on where too few are known."""
    cover = resize_maps(known, GRID)
    cells = np.where(cover > 0.5, local_means(planes, known, GRID), np.nan)
    margins = [(0, 0), *((side // 2, side // 2) for side in WINDOW[::-1])]
    windows = sliding_window_view(np.pad(cells, margins, constant_values=np.nan), WINDOW[::-1], (1, 2))
    ordered = np.sort(windows.reshape(*cells.shape, -1))  # NaNs come last. `nanmedian` is ten times as slow
    counts = np.count_nonzero(~np.isnan(ordered[0]), axis=-1)
    is_enough = counts >= LEAST_KNOWN * ordered.shape[-1]
    if not is_enough.any():
        return np.asarray(np.median(planes[:, known], axis=1)[:, None, None] + np.zeros(GRID[::-1], np.float32))
    medians = np.take_along_axis(ordered, counts[None, ..., None] // 2, -1)[..., 0]
    return ndimage.uniform_filter(local_means(np.nan_to_num(medians), is_enough, GRID), (1, 3, 5))


def noise_like(detail: Floats, known: Region, rng: np.random.Generator) -> Floats:
    """Noise of unit variance with the spectrum of `detail`, (H, W). Its phases, which hold all shapes, are random."""
    used = used_rows(known)
    centres = used.start + (used.stop - used.start) * np.linspace(0, 1, BANDS) ** 1.5
    rows = np.arange(used.start, used.stop)
    noise = np.zeros_like(detail)
    for band in np.eye(BANDS):
        weights = np.sqrt(np.interp(rows, centres, band)).astype(np.float32)[:, None]  # their squares add up to 1
        inside = used_rows(weights)
        if inside.stop == 0:
            continue
        own = slice(used.start + inside.start, used.start + inside.stop)
        windowed = detail[own] * known[own] * weights[inside]
        shape = [fft.next_fast_len(side, real=True) for side in windowed.shape]
        amplitudes = np.abs(fft.rfft2(windowed, shape))
        phases = rng.standard_normal((*amplitudes.shape, 2), np.float32).view(np.complex64)[..., 0]
        drawn = fft.irfft2(amplitudes * phases, shape)[: windowed.shape[0], : windowed.shape[1]]
        noise[own] += drawn * weights[inside] / (drawn.std() + 1e-6)
    return noise
