"""Multiscale SIFT and color descriptors: several views of one image."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.validation import require_integer, require_set, validate_params
from i2cdml.features import sift
from i2cdml.features.bag import Bag, make_point_grid
from i2cdml.features.describer import Describer
from i2cdml.features.image_io import LUMA_WEIGHTS, ImageLike, Shape, load_image
from i2cdml.features.image_record import encode_jpeg, normalize_min_max

NOMINAL_SIDE = 256  # each image is resized to the area of a square of this side
MAX_SIDE_RATIO = 2  # between either side and `NOMINAL_SIDE`, so that the largest patch fits
BLUR, CONTRAST_FLOOR = 0.4, 0.5
VIEW_KINDS = ("mirrored", "plain", "colour")

_MIRRORED_CELLS = np.arange(128).reshape(sift.CELLS_PER_SIDE, sift.CELLS_PER_SIDE, -1)[:, ::-1]
#: For each mirror-invariant kind of view, the permutation that mirrors a descriptor.
MIRROR_PERMUTATIONS = {
    "mirrored": _MIRRORED_CELLS[..., 4 - np.arange(sift.ORIENTATION_COUNT)].ravel(),
    "colour": _MIRRORED_CELLS.ravel(),
}
_PATCH_SIZE = require_integer(8, NOMINAL_SIDE // MAX_SIDE_RATIO, multiple_of=8)


class RichSIFT(Describer):
    """Describe an image in several views, each a grid of patches of one size and kind.

    The image is first resized to the area of 256x256 pixels, so every image costs about the same.

    Parameters
    ----------
    mirrored : tuple of int
        Patch sizes of mirror-invariant views, in multiples of 8 up to 128. The right half of the
        image is reflected onto the left, so that a patch can match another's mirror image.
    plain : tuple of int
        Patch sizes of views that distinguish left from right.
    colour : tuple of int
        Patch sizes of mirror-invariant views with color histograms in place of orientations.
    step : int
        The approximate stride between patches, in pixels.

    Examples
    --------
    >>> bag = RichSIFT().describe(np.random.default_rng(0).random((60, 60, 3)))
    >>> bag.descriptors.shape[1], set(bag.views.tolist())
    (128, {0, 1, 2, 3, 4, 5})
    """

    _constraints = dict.fromkeys(VIEW_KINDS, require_set(_PATCH_SIZE, min_length=0))
    _constraints["step"] = require_integer(2)

    def __init__(
        self,
        mirrored: tuple[int, ...] = (16, 32, 72),
        plain: tuple[int, ...] = (48, 96),
        colour: tuple[int, ...] = (48,),
        step: int = 12,
    ) -> None:
        self.mirrored = mirrored
        self.plain = plain
        self.colour = colour
        self.step = step

    def describe(self, image: ImageLike) -> Bag:
        """Return the `Bag` of one image, view by view."""
        loaded = load_image(image, _get_target_shape)
        rgb = loaded.to_rgb()
        gray = rgb @ LUMA_WEIGHTS
        # Gradients need the full resolution, but pooling does not.
        halve = partial(cv2.resize, dsize=None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        orientation_maps = halve(sift.compute_orientation_maps(gray, BLUR))
        color_maps = compute_color_maps(halve(rgb))
        descriptors, positions = [], []
        for kind, size, tops, lefts in self._iterate_views(gray.shape):
            maps = color_maps if kind == "colour" else orientation_maps
            cell_size = size // 2 // sift.CELLS_PER_SIDE
            histograms = sift.pool_cells(maps, tops // 2, lefts // 2, cell_size)
            view = sift.normalize_descriptors(np.sqrt(histograms), CONTRAST_FLOOR)
            centers = make_point_grid(np.linspace(0, 1, len(lefts)), np.linspace(0, 1, len(tops)))
            if kind in MIRROR_PERMUTATIONS:
                is_right = centers[:, 0] > 0.5
                view[is_right] = view[is_right][:, MIRROR_PERMUTATIONS[kind]]
                centers[is_right, 0] = 1 - centers[is_right, 0]
            descriptors.append(view)
            positions.append(centers)
        return Bag(
            descriptors=np.vstack(descriptors),
            positions=np.vstack(positions),
            image=normalize_min_max(gray),
            views=np.repeat(np.arange(len(positions), dtype=np.int8), [*map(len, positions)]),
            photo=encode_jpeg(cv2.convertScaleAbs(rgb, alpha=255)),
            content_hash=loaded.content_hash,
        )

    def count(self, image: ImageLike) -> int:
        views = self._iterate_views(load_image(image, _get_target_shape).shape)
        return sum(len(tops) * len(lefts) for *_, tops, lefts in views)

    def patches(self, bag: Bag) -> tuple[NDArray, NDArray]:
        views = list(self._iterate_views(np.shape(bag.image)))  # type: ignore[arg-type]
        centers = [make_point_grid(lefts, tops) + (size - 1) / 2 for _, size, tops, lefts in views]
        return np.vstack(centers), np.repeat([view[1] for view in views], [*map(len, centers)])

    def _iterate_views(self, shape: tuple[int, ...]) -> Iterator[tuple[str, int, NDArray, NDArray]]:
        """Yield each view's kind and patch size, with the top and left offsets of its patches."""
        validate_params(self)
        views = [(kind, int(size)) for kind in VIEW_KINDS for size in np.ravel(getattr(self, kind))]
        if not views:
            raise ValueError("`mirrored`, `plain` and `colour` must not all be empty.")
        for kind, size in views:
            yield kind, size, self._get_offsets(shape[0] - size), self._get_offsets(shape[1] - size)

    def _get_offsets(self, max_offset: int) -> NDArray:
        """Return an even number of even offsets from 0 to `max_offset`."""
        count = 2 * round(max_offset // 2 / self.step) or 2
        return 2 * np.linspace(0, max_offset // 2, count).round().astype(int)


def compute_color_maps(rgb: NDArray) -> NDArray[np.float32]:
    """Assign each pixel softly to the corners of the RGB cube; shape (h, w, 8)."""
    weights = rgb**2 / (rgb**2 + (1 - rgb) ** 2)
    red, green, blue = ((1 - plane, plane) for plane in np.moveaxis(weights, 2, 0))
    return np.dstack([r * g * b for r in red for g in green for b in blue])


def _get_target_shape(height: int, width: int) -> Shape:
    """Return even sides with about the nominal area."""
    ratio = np.clip(np.sqrt(height / width), 1 / MAX_SIDE_RATIO, MAX_SIDE_RATIO)
    return 2 * round(NOMINAL_SIDE / 2 * ratio), 2 * round(NOMINAL_SIDE / 2 / ratio)
