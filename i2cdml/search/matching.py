"""Matches: each feature's nearest neighbor in each class, under a spatial restriction."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml._utils.validation import check_indices, check_shape
from i2cdml.features.feature_set import FeatureSet
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.search.ivf import CoarseQuantizer, IVFIndex

MAX_BATCH_PAIRS = 2**21  # (query, class) pairs in one batch of a search
MIN_IVF_ROWS = 16_000  # in a cell; with fewer, approximate search saves too little


@dataclass(frozen=True, eq=False)
class Matches:
    """Feature j of `queries` has its nearest neighbor in class c at `database[indices[c, j]]`.

    The index is -1 where a training image's class has no other group. `query_weights`, which the
    paper does not have, multiply all the costs of feature j. With a `shortlist`, a mask of shape
    (N, C), the costs and distances of the other pairs of an image and a class are undefined.
    """

    queries: FeatureSet
    database: NDArray
    indices: NDArray[np.int32]
    query_weights: NDArray | None = None
    shortlist: NDArray | None = None

    def get_images(self, label: int) -> NDArray:
        """Return the images whose distances to the class `label` are defined."""
        images = np.arange(len(self.queries))
        return images if self.shortlist is None else images[self.shortlist[:, label]]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of residuals. Bytes need only float32; other inputs may have any scale."""
        is_bytes = self.queries.descriptors.itemsize == self.database.itemsize == 1
        return np.dtype(np.float32 if is_bytes else np.float64)

    def subsample(self, count: int) -> Matches:
        """Return the matches of up to `count` evenly spaced features of each image."""
        bounds = zip(self.queries.starts, self.queries.starts[1:])
        samples = [np.linspace(start, stop - 1, min(count, stop - start)) for start, stop in bounds]
        rows = np.concatenate(samples).round().astype(int)
        starts = np.cumsum([0, *map(len, samples)])
        return Matches(
            queries=FeatureSet(self.queries.descriptors[rows], None, starts),
            database=self.database,
            indices=self.indices.take(rows, axis=1),
            query_weights=None if self.query_weights is None else self.query_weights[rows],
        )


@dataclass(eq=False)
class ClassNeighborSearch:
    """The indexes over one `view` of `bank`, from `first_row` on: one per cell of the `grid`.

    A feature is searched only in its own cell (section 2.5). If some class has nothing there, it
    is searched in the whole image for every class, so that an empty cell favors no class.

    `quantizers` has an entry for each cell that is searched approximately. Any that a large cell
    lacks is fitted on construction, unless `exact`.
    """

    bank: MemoryBank
    grid: int = 1
    exact: bool = False
    view: int = 0
    first_row: int = 0
    quantizers: dict[int, CoarseQuantizer] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.quantizers is None:
            self.quantizers = self._fit_quantizers(previous={})

    @property
    def features(self) -> FeatureSet:
        """The training features that are searched."""
        return self.bank.views[self.view]

    def extend(self, bank: MemoryBank) -> Self:
        """Return the search of `bank`, which starts with this one's images. Centroids are kept."""
        search = replace(self, bank=bank)
        search.quantizers = search._fit_quantizers(self.quantizers)
        return search

    def match(self, queries: FeatureSet, group_ids: NDArray | None = None) -> Matches:
        """Match `queries`. If `group_ids` are given, image i skips the group `group_ids[i]`."""
        width, expected = queries.descriptors.shape[1], self.features.descriptors.shape[1]
        if width != expected:
            raise ValueError(f"Expected descriptors of {expected} columns, got {width}.")
        indices = np.full((len(self.bank.classes), len(queries.descriptors)), -1, np.int32)
        self.search_cells(queries, group_ids, np.arange(indices.shape[1]), indices)
        self.search_unmatched(queries, group_ids, indices)
        return self.weight_queries(Matches(queries, self.features.descriptors, indices))

    def weight_queries(self, matches: Matches) -> Matches:
        """Return `matches` with their query weights. The paper has none."""
        return matches

    def match_training(self, images: NDArray | None = None) -> Matches:
        """Return the leave-one-out matches of all training images, or of the sorted `images`."""
        images = np.arange(len(self.bank)) if images is None else images
        return self.match(self.features.take(images), self.bank.group_ids[images])

    def search_cells(
        self,
        queries: FeatureSet,
        group_ids: NDArray | None,
        rows: NDArray,
        indices: NDArray,
        probe_factor: float = 1.0,
    ) -> None:
        """Write the neighbors of some `rows` of `queries`, within their cells, to `indices`."""
        indexes = self._indexes

        def search_batch(job: tuple[int, NDArray]) -> None:
            cell, batch = job
            database_rows, index = indexes[cell]
            excluded = None if group_ids is None else group_ids[queries.image_ids[batch]]
            neighbors = index.search(queries.descriptors[batch], excluded, probe_factor)
            indices[:, batch] = database_rows.take(neighbors).T

        batch_size = min(2**15, MAX_BATCH_PAIRS // len(indices) + 1)
        jobs = [
            (cell, rows[members[batch]])
            for cell, members in _group_by_cell(queries.get_cells(self.grid)[rows]).items()
            if cell in indexes
            for batch in make_batch_slices(len(members), batch_size, 256)
        ]
        map_parallel(search_batch, jobs, f"Matching at {self.grid}x{self.grid}")

    def search_unmatched(
        self, queries: FeatureSet, group_ids: NDArray | None, indices: NDArray
    ) -> None:
        """Search the whole image for each feature that lacks a neighbor in some class."""
        if self.grid == 1:
            return
        missing_counts = sum(row < 0 for row in indices)
        if group_ids is not None:  # a class's only group has no match there, in any cell
            is_singleton = np.isin(group_ids, self.bank.group_ids[~self.bank.has_positive])
            missing_counts -= is_singleton[queries.image_ids]
        if np.any(missing_counts):
            rows = np.flatnonzero(missing_counts)
            self._unrestricted.search_cells(queries, group_ids, rows, indices)

    def release_indexes(self) -> None:
        """Free the indexes' copies of the descriptors. The next search rebuilds them."""
        vars(self).pop("_indexes", None)
        vars(self).pop("_unrestricted", None)

    def _fit_quantizers(self, previous: dict[int, CoarseQuantizer]) -> dict[int, CoarseQuantizer]:
        cell_rows = self._get_cell_rows()
        cell_sizes = np.bincount(self.features.get_cells(self.grid))
        cells = [cell for cell in cell_rows if cell_sizes[cell] >= MIN_IVF_ROWS and not self.exact]

        def fit_quantizer(cell: int) -> CoarseQuantizer | None:
            rows = cell_rows[cell]
            labels = self.bank.labels[self.features.image_ids[rows]]
            fit = previous[cell].extend if cell in previous else CoarseQuantizer.fit
            return fit(self._take_descriptors(rows), labels, len(self.bank.classes))

        fitted = zip(cells, map_parallel(fit_quantizer, cells))
        return {cell: quantizer for cell, quantizer in fitted if quantizer}

    @cached_property
    def _indexes(self) -> dict[int, tuple[NDArray, IVFIndex]]:
        """For each cell, its training rows and its index."""
        cell_rows = self._get_cell_rows()

        def build_index(cell: int) -> tuple[NDArray, IVFIndex]:
            rows = cell_rows[cell]
            images = self.features.image_ids[rows]
            index = IVFIndex(
                self._take_descriptors(rows),
                self.bank.labels[images],
                len(self.bank.classes),
                self.bank.group_ids[images],
                self.quantizers.get(cell),
            )
            return np.append(rows, -1).astype(np.int32), index  # the index -1 maps to -1

        return dict(zip(cell_rows, map_parallel(build_index, cell_rows)))

    @cached_property
    def _unrestricted(self) -> ClassNeighborSearch:
        return ClassNeighborSearch(self.bank, 1, self.exact, self.view)

    def _get_cell_rows(self) -> dict[int, NDArray]:
        members = _group_by_cell(self.features.get_cells(self.grid)[self.first_row :])
        return {cell: rows + self.first_row for cell, rows in members.items()}

    def _take_descriptors(self, rows: NDArray) -> NDArray:
        descriptors = self.features.descriptors
        return descriptors if len(rows) == len(descriptors) else descriptors.take(rows, axis=0)

    def check_state(self) -> None:
        """Raise `ValueError` if loaded arrays are inconsistent."""
        cell_sizes = np.bincount(self.features.get_cells(self.grid)[self.first_row :])
        width = self.features.descriptors.shape[1]
        for cell, quantizer in self.quantizers.items():
            list_count = len(quantizer.centroids)
            check_shape("centroids", quantizer.centroids, (list_count, width))
            check_shape("list_ids", quantizer.list_ids, (cell_sizes[cell],))
            check_indices("list_ids", quantizer.list_ids, list_count)
            for column, stop in zip(quantizer.replicated_rows.T, [cell_sizes[cell], list_count]):
                check_indices("replicated_rows", column, stop)


def _group_by_cell(cells: NDArray) -> dict[int, NDArray]:
    """Return the indices at which each distinct value occurs in `cells`."""
    counts = np.bincount(cells)
    groups = np.split(np.argsort(cells, kind="stable"), counts.cumsum()[:-1])
    return {int(cell): groups[cell] for cell in np.flatnonzero(counts)}
