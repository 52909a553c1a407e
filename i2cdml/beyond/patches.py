"""Dense patch features for anomaly detection, and their encoding as bytes."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, ClassVar, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.parallel import map_parallel
from i2cdml._utils.validation import (
    NONE,
    require_integer,
    require_real,
    require_set,
    validate_params,
)
from i2cdml.beyond import encoding
from i2cdml.beyond.multiscale_sift import CONTRAST_FLOOR
from i2cdml.beyond.vit import DEFAULT_NETWORK, NetworkDescriber
from i2cdml.features import sift
from i2cdml.features.bag import GLOBAL_VIEW, Bag, get_pixel_centers, get_view_ids
from i2cdml.features.describer import Describer
from i2cdml.features.feature_set import BagLike, FeatureSet, sample_bags
from i2cdml.features.image_io import ImageLike, LoadedImage, load_image
from i2cdml.features.image_record import encode_jpeg, normalize_min_max
from i2cdml.features.memory_bank import ViewEncoder

MAX_SIDE = 65_000  # pixels after resizing; a JPEG thumbnail holds no more
TILE_MARGIN = 3  # cells of context on each side of a seam between tiles
CHROMA_WEIGHT, EXTREMES_WEIGHT = 2.0, 0.6  # beside a SIFT descriptor of unit norm
MIN_ENCODED_WIDTH = 128  # shorter descriptors are spread over more bytes, to avoid clipping
CLIP_RATIO = 1.5  # a descriptor is clipped at this multiple of the largest training norm


@dataclass(frozen=True, eq=False)
class PatchBag(Bag):
    """A bag that knows its image's (height, width), and can describe it rotated by some degrees."""

    original_shape: tuple[int, int] | None = None
    describe_rotated: Callable[[float], Bag] | None = None


class PatchDescriber(Describer):
    """The base class of describers with one feature per square cell of the image.

    The aspect ratio is kept. Large images are described in overlapping tiles.
    """

    resolution: int
    batch_size = 20
    min_side: ClassVar[float] = 224  # pixels; a smaller image is enlarged to this shorter side
    max_tile_side: ClassVar[int] = 48  # cells

    def get_cell_size(self) -> int:
        """Return the side of a cell in pixels."""
        raise NotImplementedError

    def describe_tile(self, pixels: NDArray) -> NDArray:
        """Return the features (rows, columns, d) of RGB `pixels` from 0 to 1."""
        raise NotImplementedError

    def describe(self, image: ImageLike) -> PatchBag:
        validate_params(self)
        loaded = load_image(image, partial(self._get_shape, self.get_cell_size()))
        bag = self._describe_rotated(loaded, 0)
        return PatchBag(
            descriptors=bag.descriptors,
            positions=bag.positions,
            image=normalize_min_max(loaded.to_gray()),
            photo=encode_jpeg(loaded.to_uint8()),
            content_hash=loaded.content_hash,
            original_shape=loaded.original_shape,
            describe_rotated=partial(copy(self)._describe_rotated, loaded),
        )

    def patches(self, bag: Bag) -> tuple[NDArray, NDArray]:
        return get_pixel_centers(bag), np.full(len(bag), 2 * self.get_cell_size())

    def _get_shape(self, cell_size: int, height: int, width: int) -> tuple[int, int]:
        side = min(height, width)
        scale = min(max(side, self.min_side), self.resolution) / side
        if scale * max(height, width) > MAX_SIDE:
            raise ValueError(f"its longer side would exceed {MAX_SIDE} pixels. Split it")
        rows, columns = (max(1, round(scale * length / cell_size)) for length in (height, width))
        return rows * cell_size, columns * cell_size

    def _describe_rotated(self, loaded: LoadedImage, angle: float) -> Bag:
        """Describe a rotated copy. Each feature keeps its position in the unrotated image."""
        pixels, cell_size = _rotate_image(loaded.to_rgb(), angle), self.get_cell_size()
        rows, columns = (side // cell_size for side in loaded.shape)
        grid = None
        for tile in product(self._split_axis(rows), self._split_axis(columns)):
            window = tuple(slice(cells.start * cell_size, cells.stop * cell_size) for cells in tile)
            features = self.describe_tile(pixels[window])
            grid = np.empty((rows, columns, features.shape[2]), "f4") if grid is None else grid
            top, left = (TILE_MARGIN if cells.start else 0 for cells in tile)
            grid[tile][top:, left:] = features[top:, left:]
        centers = np.meshgrid(*((np.arange(count) + 0.5) / count for count in (columns, rows)))
        positions = _rotate_image(np.dstack(centers).astype(np.float32), angle)
        return Bag(np.reshape(grid, (rows * columns, -1)), positions.reshape(-1, 2))  # type: ignore[arg-type]

    def _split_axis(self, cell_count: int) -> list[slice]:
        size = min(cell_count, self.max_tile_side)
        step_count = -((size - cell_count) // (self.max_tile_side - 2 * TILE_MARGIN))
        starts = np.linspace(0, cell_count - size, step_count + 1).round().astype(int)
        return [slice(start, start + size) for start in starts]


class PatchSIFT(PatchDescriber):
    """Describe patches 8 pixels apart by RootSIFT, and by the chroma and extremes of their center.

    Parameters
    ----------
    resolution : int
        The largest shorter side in pixels. A larger image is reduced to it.
    patch_size, blur
        As for `DenseSIFT`. `patch_size` is 16, 24 or 32.
    """

    _constraints = {
        "resolution": require_integer(16),
        "patch_size": require_integer(16, 32, multiple_of=8),
        "blur": require_real(),
    }

    def __init__(self, resolution: int = 256, patch_size: int = 16, blur: float = 1.2) -> None:
        self.resolution = resolution
        self.patch_size = patch_size
        self.blur = blur

    def get_cell_size(self) -> int:
        return 8

    def describe_tile(self, pixels: NDArray) -> NDArray:
        size = self.get_cell_size()
        gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        padded = np.pad(gray, self.patch_size // 2, "reflect")
        maps = sift.compute_orientation_maps(padded, self.blur)
        tops, lefts = (np.arange(size // 2, side, size) for side in gray.shape)
        histograms = sift.pool_cells(maps, tops, lefts, self.patch_size // sift.CELLS_PER_SIDE)
        codes = sift.normalize_descriptors(np.sqrt(histograms), CONTRAST_FLOOR)
        edges = codes.reshape(len(tops), len(lefts), -1) / np.float32(sift.DESCRIPTOR_NORM)
        # SIFT is invariant to color and to contrast, which a stain or a small spot changes.
        window, centers = np.ones((2 * size, 2 * size), np.uint8), np.ix_(tops, lefts)
        chroma = cv2.blur(pixels - gray[..., None], window.shape)[centers]
        smooth = cv2.GaussianBlur(gray, (0, 0), 1) / (gray.mean() or 1)
        extremes = np.dstack([cv2.erode(smooth, window), cv2.dilate(smooth, window)])[centers]
        extremes -= cv2.blur(smooth, window.shape)[centers][..., None]
        return np.dstack([edges, CHROMA_WEIGHT * chroma, EXTREMES_WEIGHT * extremes])


class PatchTokens(PatchDescriber, NetworkDescriber):
    """Describe each patch of a vision transformer by the mean of its unit tokens in some layers.

    Parameters
    ----------
    network : str
        As for `DeepTokens`.
    resolution : int
        The largest shorter side in pixels. A larger image is reduced to it.
    layers : tuple of int, or None
        Layers count from 1. None is the deeper half of the network.
    """

    _constraints = NetworkDescriber._constraints | {"resolution": require_integer(16)}
    _constraints["layers"] = require_set(require_integer()) | NONE

    def __init__(self, network: str = DEFAULT_NETWORK, resolution: int = 448, layers: Any = None):
        self.network = network
        self.resolution = resolution
        self.layers = layers

    def get_cell_size(self) -> int:
        return self.get_network().patch_size

    def describe_tile(self, pixels: NDArray) -> NDArray:
        depth = self.get_network().layer_count
        layers = range(depth // 2 + 1, depth + 1) if self.layers is None else self.layers
        _, (tokens,) = self.compute_tokens(pixels[None], np.atleast_1d(layers).tolist())
        return encoding.normalize_rows(encoding.normalize_rows(tokens).mean(axis=0))


@dataclass(frozen=True)
class Projection(ViewEncoder):
    """Encodes patches as signed bytes: `(descriptor - mean) @ axes`, whitened to some power.

    Unlike `Whitening`, it keeps each descriptor's norm, and mixes the principal axes at random,
    since an anomaly may lie far out along any of them. A `mean` of None is each image's own.
    """

    whitening: float
    axes: Any = field(default=None, compare=False, repr=False)
    mean: Any = field(default=None, compare=False, repr=False)

    @property
    def min_row_count(self) -> int:
        return encoding.MIN_ROWS_PER_DIMENSION * len(self.axes)

    def fit(self, bags: Sequence[BagLike], earlier_bags: Sequence[Bag]) -> Self:
        sample = [*earlier_bags, *sample_bags(bags, encoding.WHITENING_IMAGE_COUNT)]
        rows = FeatureSet.stack(map(_select_patches, sample)).descriptors
        rng, width = np.random.default_rng(0), max(rows.shape[1], MIN_ENCODED_WIDTH)
        rows = rows[rng.permutation(len(rows))[: encoding.WHITENING_SAMPLE_SIZE]]
        mean = rows.mean(axis=0)
        rows = rows - mean
        rotation = np.linalg.qr(rng.normal(size=(width, width))).Q[: rows.shape[1]]
        axes = encoding.compute_whitening_axes(rows, self.whitening, ridge=0.02) @ rotation
        max_norm = np.linalg.norm(rows @ axes.astype(rows.dtype), axis=1).max()
        return replace(self, axes=axes / (CLIP_RATIO * max_norm or 1), mean=mean)

    def transform(self, bags: Sequence[Bag]) -> list[FeatureSet]:
        return [FeatureSet.stack(map_parallel(self._encode_bag, bags))]

    def extract_global(self, bags: Sequence[Bag]) -> NDArray:
        """Return each image's mean patch, shape (N, 1, d)."""
        return np.array([[_select_patches(bag).descriptors.mean(axis=0)] for bag in bags])

    def _encode_bag(self, bag: Bag) -> Bag:
        patches = _select_patches(bag)
        rows = patches.descriptors
        if (width := rows.shape[1]) != len(self.axes):
            raise ValueError(f"Expected descriptors of {len(self.axes)} columns, got {width}.")
        mean = rows.mean(axis=0) if self.mean is None else self.mean
        rows = (rows - mean) @ self.axes.astype(rows.dtype)
        rows *= encoding.INT8_TARGET_NORM / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1)
        return replace(patches, descriptors=encoding.quantize_int8(rows))


def _select_patches(bag: Bag) -> Bag:
    """Return the features of `bag` that are not global, in floating point."""
    is_local = get_view_ids(bag) != GLOBAL_VIEW
    rows = bag.descriptors[is_local].astype(np.result_type(bag.descriptors, np.float32), copy=False)
    return Bag(rows, None if bag.positions is None else bag.positions[is_local])


def _rotate_image(pixels: NDArray, angle: float) -> NDArray:
    """Rotate about the center by `angle` degrees, and fill the corners by reflection."""
    height, width = pixels.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), angle, 1)
    options: dict[str, Any] = {"dsize": (width, height), "borderMode": cv2.BORDER_REFLECT_101}
    return cv2.warpAffine(pixels, matrix, **options) if angle else pixels
