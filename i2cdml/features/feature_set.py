"""The bags of many images as contiguous arrays, and the validation and batching of bags."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.validation import check_indices, check_shape, check_vectors
from i2cdml.features.bag import Bag

type BagLike = Bag | NDArray

MAX_BATCH_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """The n features of N images: image i has the rows `starts[i]:starts[i + 1]`.

    `descriptors` has shape (n, d), and `positions` (n, 2) if every image has them.
    """

    descriptors: NDArray
    positions: NDArray | None
    starts: NDArray

    @classmethod
    def stack(cls, images: Iterable[BagLike]) -> Self:
        """Validate and concatenate bags, or plain (m, d) arrays."""
        bags = list(check_bags(images))
        return cls._join(bags, [len(bag) for bag in bags])

    @classmethod
    def concatenate(cls, parts: Sequence[FeatureSet]) -> Self:
        """Return the images of all `parts`, in order."""
        return cls._join(parts, np.concatenate([part.sizes for part in parts]))

    @classmethod
    def _join(cls, parts: Sequence, sizes: Any) -> Self:
        if not parts:
            raise ValueError("`X` must contain at least 1 image, got 0.")
        widths = sorted({part.descriptors.shape[1] for part in parts})
        if len(widths) > 1:
            raise ValueError(f"All descriptors must have one number of columns, got {widths}.")
        descriptors = np.concatenate([part.descriptors for part in parts])
        if descriptors.dtype not in (np.uint8, np.int8, np.float32):
            descriptors = descriptors.astype(np.float64, copy=False)
        has_positions = all(part.positions is not None for part in parts)
        positions = np.concatenate([part.positions for part in parts]) if has_positions else None
        return cls(descriptors, positions, np.cumsum([0, *sizes]))

    def take(self, images: NDArray) -> FeatureSet:
        """Return the images with the ascending indices `images`."""
        if len(images) == len(self):
            return self
        rows = np.flatnonzero(np.repeat(np.isin(np.arange(len(self)), images), self.sizes))
        positions = None if self.positions is None else self.positions[rows]
        return FeatureSet(self.descriptors[rows], positions, np.cumsum([0, *self.sizes[images]]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, image: int) -> Bag:
        rows = self.get_rows(range(len(self))[image])
        return Bag(self.descriptors[rows], None if self.positions is None else self.positions[rows])

    def __iter__(self) -> Iterator[Bag]:
        return (self[image] for image in range(len(self)))

    @property
    def sizes(self) -> NDArray:
        """The number of features of each image, shape (N,)."""
        return np.diff(self.starts)

    @cached_property
    def image_ids(self) -> NDArray[np.int32]:
        """The index of each feature's image, shape (n,)."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.sizes)

    def get_rows(self, image: int) -> slice:
        """Return the rows of the image with the index `image`."""
        return slice(self.starts[image], self.starts[image + 1])

    def get_cells(self, grid: int) -> NDArray[np.int32]:
        """Return each feature's cell in a `grid` x `grid` partition of its image, shape (n,)."""
        if grid == 1:
            return np.zeros(len(self.descriptors), np.int32)
        if self.positions is None:
            raise ValueError(f"A {grid}x{grid} grid needs positions: pass Bags, not plain arrays.")
        x, y = np.minimum((self.positions * grid).astype(np.int32), grid - 1).T
        return y * grid + x

    def check_state(self) -> None:
        """Raise `ValueError` if loaded arrays are inconsistent."""
        row_count = len(self.descriptors)
        check_indices("starts", self.starts, row_count + 1)
        check_indices("sizes", self.sizes, row_count + 1, low=1)
        check_shape("descriptors", self.descriptors[:, 0], (self.sizes.sum(),))
        check_shape("positions", self.positions, (row_count, 2))


def interleave_views(views: Sequence[FeatureSet]) -> FeatureSet:
    """Return the features of all `views`, ordered by image and then by view."""
    if len(views) == 1:
        return views[0]
    joined = FeatureSet.concatenate(views)
    order = np.argsort(np.concatenate([view.image_ids for view in views]), kind="stable")
    positions = None if joined.positions is None else joined.positions.take(order, axis=0)
    starts = np.sum([view.starts for view in views], axis=0)
    return FeatureSet(joined.descriptors.take(order, axis=0), positions, starts)


def get_interleaved_rows(views: Sequence[FeatureSet], view: int, rows: NDArray) -> NDArray:
    """Return where `interleave_views` puts some `rows` of `views[view]`."""
    images = views[view].image_ids[rows]
    earlier_counts = sum(each.starts[images + 1] for each in views[:view])
    return rows + earlier_counts + sum(each.starts[images] for each in views[view + 1 :])


def check_bag(image: Any, index: int) -> Bag:
    """Return a bag or a plain array as a valid `Bag`. Error messages quote its `index`."""
    if isinstance(image, str | os.PathLike):
        raise ValueError(f"Expected descriptors, got the path {image}. Put DenseSIFT first.")
    source = image if hasattr(image, "descriptors") else Bag(image)
    values = {field.name: getattr(source, field.name, None) for field in fields(Bag)}
    descriptors = check_vectors(source.descriptors, f"the descriptors of image {index}")
    if not len(descriptors):
        raise ValueError(f"Expected at least 1 descriptor for image {index}, got 0.")
    positions = values["positions"]
    if positions is not None:
        positions = np.asarray(positions, np.float32)
        if positions.shape != (len(descriptors), 2) or not (abs(positions - 0.5) <= 0.5).all():
            raise ValueError(f"Image {index} needs one position (x, y) in [0, 1] per feature.")
    arguments: dict[str, Any] = values | {"descriptors": descriptors, "positions": positions}
    return Bag(**arguments)


def check_bags(images: Iterable[BagLike]) -> Iterator[Bag]:
    """Yield each of `images` as a valid `Bag`."""
    return (check_bag(image, index) for index, image in enumerate(images))


def sample_bags(bags: Sequence[BagLike], count: int) -> list[Bag]:
    """Return up to `count` evenly spaced bags, validated. Other lazy bags stay undescribed."""
    if not len(bags):
        raise ValueError("`X` must contain at least 1 image, got 0.")
    stride = -(-len(bags) // count)
    return [check_bag(bag, index * stride) for index, bag in enumerate(bags[::stride])]


def iterate_batches(images: Iterable[BagLike], class_count: int) -> Iterator[list[Bag]]:
    """Yield validated bags in batches whose matches in `class_count` classes fit in memory."""
    batch, byte_count = [], 0
    for bag in check_bags(images):
        batch.append(bag)
        byte_count += 4 * bag.descriptors.nbytes + 8 * class_count * len(bag)
        if byte_count >= MAX_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch
