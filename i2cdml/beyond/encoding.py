"""PCA whitening of each view's descriptors to signed bytes, with their positions appended."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml.features.bag import GLOBAL_VIEW, Bag, get_global_descriptors, get_view_ids
from i2cdml.features.feature_set import BagLike, FeatureSet, sample_bags
from i2cdml.features.memory_bank import ViewEncoder
from i2cdml.search.byte_search import MAX_SIGNED_VALUE

WHITENING_IMAGE_COUNT = 256  # the most images from which a whitening is estimated
WHITENING_SAMPLE_SIZE = 40_000  # the most descriptors, likewise
MIN_ROWS_PER_DIMENSION = 20  # a whitening from fewer descriptors is estimated again
INT8_TARGET_NORM = 175  # after rounding, a row stays within the byte kernel's limit of 181


def compute_whitening_axes(deviations: NDArray, power: float, ridge: float) -> NDArray:
    """Return the principal axes of `deviations` (n, d) as columns, by decreasing variance.

    Each is divided by its standard deviation to the `power`. Adding `ridge` times the mean
    variance to each variance keeps the minor axes, which are mostly noise, from dominating.
    """
    variances, axes = np.linalg.eigh(deviations.T @ deviations)
    variances = variances.clip(min=0) / (variances.mean() or 1)
    return (axes * (variances + ridge) ** (-power / 2))[:, ::-1]


def normalize_rows(rows: NDArray) -> NDArray:
    """Scale each row to unit L2 norm. A row of zeros is unchanged."""
    norms = np.sqrt(np.einsum("...k,...k", rows, rows))[..., None]
    return rows / np.where(norms > 0, norms, 1)


def quantize_int8(values: NDArray) -> NDArray[np.int8]:
    """Round `values`, and clip them to the range of the byte kernel."""
    return values.round().clip(-MAX_SIGNED_VALUE, MAX_SIGNED_VALUE).astype(np.int8)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Centers one view's descriptors on `mean`, projects them on `axes`, and normalizes them.

    Without the normalization, the few descriptors near the mean would be hubs. Positions are
    appended, times `position_weight`, as a soft form of the paper's spatial restriction.
    """

    mean: NDArray
    axes: NDArray
    position_weight: float

    @classmethod
    def fit(cls, rows: NDArray, dimensions: int, power: float, position_weight: float) -> Self:
        """Estimate up to `dimensions` axes from the descriptors `rows`, shape (n, d)."""
        indices = np.random.default_rng(0).permutation(len(rows))[:WHITENING_SAMPLE_SIZE]
        sample = rows[indices].astype(np.float64)
        mean = sample.mean(axis=0)
        axes = compute_whitening_axes(sample - mean, power, ridge=0.02)[:, :dimensions]
        axes = axes / (np.abs(sample - mean).max() or 1)  # so that float32 cannot overflow
        return cls(mean, axes, position_weight)

    def transform(self, features: FeatureSet) -> FeatureSet:
        """Return `features` with int8 descriptors, whose last two columns are the position."""
        width = features.descriptors.shape[1]
        if width != len(self.mean):
            raise ValueError(f"Expected descriptors of {len(self.mean)} columns, got {width}.")
        if self.position_weight and features.positions is None:
            raise ValueError("Pass Bags with positions, or set `position_weight` to 0.")
        dtype = np.result_type(features.descriptors, np.float32)
        mean, axes = self.mean.astype(dtype), self.axes.astype(dtype)
        scale = dtype.type(INT8_TARGET_NORM / np.sqrt(1 + self.position_weight**2 / 2))
        encoded = np.zeros((len(features.descriptors), axes.shape[1] + 2), np.int8)

        def encode_batch(rows: slice) -> None:
            directions = normalize_rows((features.descriptors[rows] - mean) @ axes)
            encoded[rows, :-2] = quantize_int8(scale * directions)
            if features.positions is not None:
                offsets = self.position_weight * (features.positions[rows] - 0.5)
                encoded[rows, -2:] = quantize_int8(scale * offsets)

        map_parallel(encode_batch, make_batch_slices(len(encoded), 2048, 2048))
        return replace(features, descriptors=encoded)


@dataclass(frozen=True)
class WhiteningEncoder(ViewEncoder):
    """A `Whitening` for each view ID. `MultiView` documents the parameters, which decide `==`."""

    dimensions: int
    whitening: float
    position_weight: float
    transforms: dict[int, Whitening] = field(default_factory=dict, compare=False, repr=False)

    @property
    def min_row_count(self) -> int:
        return MIN_ROWS_PER_DIMENSION * max(len(each.mean) for each in self.transforms.values())

    def fit(self, bags: Sequence[BagLike], earlier_bags: Sequence[Bag]) -> Self:
        sample = [*earlier_bags, *sample_bags(bags, WHITENING_IMAGE_COUNT)]
        all_view_ids = np.concatenate([get_view_ids(bag) for bag in sample])
        view_ids = np.setdiff1d(all_view_ids, [GLOBAL_VIEW]).tolist()

        def fit_view(view_id: int) -> Whitening:
            rows = select_view(sample, view_id).descriptors
            return Whitening.fit(rows, self.dimensions, self.whitening, self.position_weight)

        return replace(self, transforms=dict(zip(view_ids, map_parallel(fit_view, view_ids))))

    def transform(self, bags: Sequence[Bag]) -> list[FeatureSet]:
        pairs = self.transforms.items()
        return [whitening.transform(select_view(bags, view_id)) for view_id, whitening in pairs]

    def extract_global(self, bags: Sequence[Bag]) -> NDArray:
        parts = [get_global_descriptors(bag) for bag in bags]
        shapes = sorted({part.shape for part in parts})
        if len(shapes) > 1:
            raise ValueError(f"All images need global descriptors of one shape, got {shapes}.")
        return np.array(parts)

    def get_feature_indices(self, bag: Bag) -> list[NDArray]:
        return [np.flatnonzero(get_view_ids(bag) == view_id) for view_id in self.transforms]


def select_view(bags: Sequence[Bag], view_id: int) -> FeatureSet:
    """Return the features of `bags` that have the view `view_id`."""
    parts = []
    for bag in bags:
        rows = np.flatnonzero(get_view_ids(bag) == view_id)
        if not len(rows):
            raise ValueError(f"{bag.name or 'An image'} has no feature of the view {view_id}.")
        positions = None if bag.positions is None else bag.positions.take(rows, axis=0)
        parts.append(Bag(bag.descriptors.take(rows, axis=0), positions))
    return FeatureSet.stack(parts)
