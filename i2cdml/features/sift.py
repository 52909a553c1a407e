"""Dense SIFT (Lowe, IJCV 2004): an image becomes a bag of descriptors with their positions."""

import cv2
import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.validation import NONE, require_integer, require_real, validate_params
from i2cdml.features.bag import Bag, get_pixel_centers, make_point_grid
from i2cdml.features.describer import Describer
from i2cdml.features.image_io import ImageLike, LoadedImage, load_image, make_image_error
from i2cdml.features.image_record import encode_jpeg, normalize_min_max

CELLS_PER_SIDE, ORIENTATION_COUNT = 4, 8
DESCRIPTOR_NORM = 250  # with entries of at most 127, a dot product fits in 16 bits

# Lowe's Gaussian window, whose standard deviation is half a patch, favors the inner cells.
_GAUSSIAN = np.exp(-((np.arange(CELLS_PER_SIDE) - 1.5) ** 2) / 8).astype(np.float32)
CELL_WEIGHTS = np.outer(_GAUSSIAN, _GAUSSIAN)[..., None] / np.mean(_GAUSSIAN**2)


class DenseSIFT(Describer):
    """Describe upright patches on a regular grid by SIFT descriptors of 128 bytes.

    Parameters
    ----------
    patch_size : int
        The side of a patch in pixels, a multiple of 4.
    step : int
        The stride between patches, in pixels.
    max_side : int or None
        Larger images are first reduced to this many pixels a side.
    blur : float
        The standard deviation of the Gaussian filter before the gradients, in pixels.
    contrast_floor : float
        A patch with less contrast than this gets a shorter descriptor, in proportion. It is
        relative to the image's standard deviation, so it is independent of the pixel range.

    Examples
    --------
    >>> image = np.random.default_rng(0).random((32, 48))
    >>> DenseSIFT().transform([image])[0].descriptors.shape
    (15, 128)
    """

    _constraints = {
        "patch_size": require_integer(CELLS_PER_SIDE, multiple_of=CELLS_PER_SIDE),
        "step": require_integer(),
        "max_side": require_integer() | NONE,
        "blur": require_real(),
        "contrast_floor": require_real(),
    }

    def __init__(
        self,
        patch_size: int = 16,
        step: int = 8,
        max_side: int | None = 500,
        blur: float = 0.5,
        contrast_floor: float = 0.1,
    ) -> None:
        self.patch_size = patch_size
        self.step = step
        self.max_side = max_side
        self.blur = blur
        self.contrast_floor = contrast_floor

    def describe(self, image: ImageLike) -> Bag:
        """Return the `Bag` of one image, with its patches row by row."""
        loaded = self._load_image(image)
        gray = loaded.to_gray()
        height, width = gray.shape
        tops, lefts = map(self._get_offsets, gray.shape)
        maps = compute_orientation_maps(gray, self.blur)
        histograms = pool_cells(maps, tops, lefts, self.patch_size // CELLS_PER_SIDE)
        radius = self.patch_size / 2
        return Bag(
            descriptors=normalize_descriptors(histograms, self.contrast_floor),
            positions=make_point_grid((lefts + radius) / width, (tops + radius) / height),
            image=normalize_min_max(gray),
            photo=encode_jpeg(loaded.to_uint8()),
            content_hash=loaded.content_hash,
        )

    def count(self, image: ImageLike) -> int:
        tops, lefts = map(self._get_offsets, self._load_image(image).shape)
        return len(tops) * len(lefts)

    def patches(self, bag: Bag) -> tuple[NDArray, NDArray]:
        return get_pixel_centers(bag), np.full(len(bag), self.patch_size)

    def _load_image(self, image: ImageLike) -> LoadedImage:
        validate_params(self)
        (require_integer(self.patch_size) | NONE).check("max_side", self.max_side)
        loaded = load_image(image, self.max_side)
        if min(loaded.shape) < self.patch_size:
            size = f"{loaded.shape[1]}x{loaded.shape[0]}"
            reason = f"at {size} it is smaller than one patch (`patch_size` is {self.patch_size})"
            raise make_image_error(image, ValueError(reason))
        return loaded

    def _get_offsets(self, side: int) -> NDArray:
        """Return the first pixel of each patch along an axis, with the grid centered."""
        max_offset = side - self.patch_size
        return np.arange(max_offset % self.step // 2, max_offset + 1, self.step)


def compute_orientation_maps(gray: NDArray, blur: float) -> NDArray[np.float32]:
    """Split each pixel's gradient magnitude between its two nearest orientations; (h, w, 8).

    Orientation k points k * 45 degrees counterclockwise from the right, toward the brighter side.
    """
    gray = gray - gray.min()
    gray = gray / (gray.max() or 1)
    gray = gray / (gray.std() or 1)
    if blur:
        gray = cv2.GaussianBlur(gray, (0, 0), blur, borderType=cv2.BORDER_REPLICATE)
    gradient_x = cv2.Sobel(gray, cv2.CV_32F, 1, 0, ksize=1, borderType=cv2.BORDER_REPLICATE)
    gradient_y = -cv2.Sobel(gray, cv2.CV_32F, 0, 1, ksize=1, borderType=cv2.BORDER_REPLICATE)
    magnitudes, angles = map(np.ravel, cv2.cartToPolar(gradient_x, gradient_y))
    bins = angles * np.float32(ORIENTATION_COUNT / (2 * np.pi))
    upper_weights = magnitudes * (bins - np.floor(bins))
    lower_bins = bins.astype(np.int32)
    maps = np.zeros(gray.size * ORIENTATION_COUNT, np.float32)
    pixel_offsets = np.arange(0, maps.size, ORIENTATION_COUNT)
    maps[pixel_offsets + (lower_bins & 7)] = magnitudes - upper_weights
    maps[pixel_offsets + ((lower_bins + 1) & 7)] = upper_weights
    return maps.reshape(*gray.shape, ORIENTATION_COUNT)


def pool_cells(maps: NDArray, tops: NDArray, lefts: NDArray, cell_size: int) -> NDArray[np.float32]:
    """Average `maps` bilinearly over the 4x4 cells of each patch; shape (patches, 128)."""
    overlap = cell_size // 2  # of the triangular kernel with the previous cell
    kernel = 1 - np.abs(np.arange(-overlap, cell_size + overlap) - (cell_size - 1) / 2) / cell_size
    kernel /= kernel.sum()
    pooled = cv2.sepFilter2D(
        maps, -1, kernel, kernel, anchor=(overlap, overlap), borderType=cv2.BORDER_CONSTANT
    )
    offsets = cell_size * np.arange(CELLS_PER_SIDE)
    rows = tops[:, None, None, None] + offsets[:, None]
    columns = lefts[:, None, None] + offsets
    cells = pooled.reshape(-1, ORIENTATION_COUNT).take(rows * maps.shape[1] + columns, axis=0)
    return (cells * CELL_WEIGHTS).reshape(-1, CELLS_PER_SIDE**2 * ORIENTATION_COUNT)


def normalize_descriptors(histograms: NDArray, contrast_floor: float) -> NDArray[np.uint8]:
    """Normalize, clip at 0.2 and renormalize, as Lowe does; shorten low-contrast descriptors."""
    contrasts = np.linalg.norm(histograms, axis=1, keepdims=True)
    clipped = np.minimum(histograms, 0.2 * contrasts)
    norms = DESCRIPTOR_NORM * np.minimum(contrasts / max(contrast_floor, 1e-4), 1)
    clipped *= norms / np.maximum(np.linalg.norm(clipped, axis=1, keepdims=True), 1e-12)
    return np.minimum(clipped.round(), 127).astype(np.uint8)
