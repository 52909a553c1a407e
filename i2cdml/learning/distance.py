"""Image-to-class distances from matches: equations 1 to 3, with optional feature weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.jit import jit_compile, multiply_triangular, prefetch_row
from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml.search.matching import Matches

ESTIMATE_SAMPLE_SIZE = 16  # features per image


@dataclass(frozen=True, eq=False)
class LearnedDistance:
    """Equation 2 with feature weights. With no arguments, it is equation 1.

    Attributes
    ----------
    metrics : array, or None for the identity
    weights : array of shape (n,), or None for weights of 1
    class_bias : array of shape (C,), or 0
        Added to the distances, to correct for class imbalance.
    steps, strength
        The solver's step count and the weights' shrinkage factor, as validation chose them.
    history : dict of lists
        The solver's progress.
    """

    metrics: NDArray | None = None
    weights: NDArray | None = None
    class_bias: NDArray | float = 0.0
    steps: int = 0
    strength: float = 0.0
    history: dict[str, list] = field(default_factory=dict)

    @property
    def is_euclidean(self) -> bool:
        """Whether there are neither metrics nor weights."""
        return self.metrics is None and self.weights is None

    def compute(self, matches: Matches, costs: NDArray | None = None) -> NDArray:
        """Return each image's distance to each class. Pass `costs` if they are already known."""
        costs = self.compute_costs(matches) if costs is None else costs
        return average_costs(matches, costs, self.weights) + self.class_bias

    def compute_unlearned(self, matches: Matches) -> NDArray:
        """Return the distances that learning starts from: equation 1 plus `class_bias`."""
        return LearnedDistance(class_bias=self.class_bias).compute(matches)

    def compute_costs(self, matches: Matches) -> NDArray:
        """Return the terms of equation 2, shape (C, n)."""
        queries, database = matches.queries.descriptors, matches.database
        costs, factors = np.zeros(matches.indices.shape, matches.dtype), self._factors

        def fill_class(label: int) -> None:
            factor = np.ones(database.shape[1]) if factors is None else factors[label]
            factor = factor.astype(costs.dtype)
            if factor.ndim == 1:
                _compute_diagonal_costs(
                    queries, database, matches.indices[label], factor, costs[label]
                )
                return
            # A cost rᵀMr is |rL|², and a triangular L halves the work.
            batches = make_batch_slices(len(queries), 1024, 1024)
            if matches.shortlist is not None:
                batches = list(map(matches.queries.get_rows, matches.get_images(label)))
            for rows in batches:
                mapped = multiply_triangular(compute_residuals(matches, rows, label), factor)
                _compute_squared_norms(mapped, costs[label, rows])

        map_parallel(fill_class, range(len(costs)), "" if factors is None else "Computing costs")
        if matches.query_weights is not None:
            costs *= matches.query_weights
        return costs

    def compute_terms(self, matches: Matches) -> NDArray:
        """Return each feature's contribution, shape (C, n). An image's distance is their mean."""
        weights = 1 if self.weights is None else self.weights[matches.indices]
        terms = (weights * self.compute_costs(matches)).astype(float)
        return terms + np.reshape(self.class_bias, (-1, 1))

    def reduce_precision(self) -> LearnedDistance:
        """Return a copy whose metrics fit in float32 and whose weights fit in float16."""
        metrics, weights = self.metrics, self.weights
        if metrics is not None and metrics.ndim == 3:
            # The ridge keeps rounding from making a zero eigenvalue negative.
            ridges = 2e-7 * np.linalg.norm(metrics, axis=(1, 2), keepdims=True)
            metrics = metrics + ridges * np.eye(metrics.shape[1])
            metrics = metrics.astype(np.float32).astype(np.float64)
        if weights is not None:
            weights = weights.astype(np.float16).astype(np.float32)
        return replace(self, metrics=metrics, weights=weights)

    @cached_property
    def _factors(self) -> NDArray | None:
        """The Cholesky factors of full metrics. For one image they cost as much as the costs."""
        if self.metrics is None or self.metrics.ndim == 2:
            return self.metrics
        return np.array(map_parallel(_factor_metric, self.metrics))


def compute_residuals(matches: Matches, rows: slice | NDArray, label: int) -> NDArray:
    """Return ΔX of equation 3: the query `rows` minus their neighbors in the class `label`."""
    queries = matches.queries.descriptors[rows]
    residuals = np.empty(queries.shape, matches.dtype)
    _subtract_rows(queries, matches.database, matches.indices[label, rows], residuals)
    return residuals


def compute_costs(matches: Matches, metrics: NDArray | None = None) -> NDArray:
    """Return the terms of equation 2, or of equation 1 without `metrics`; shape (C, n)."""
    return LearnedDistance(metrics).compute_costs(matches)


def average_costs(matches: Matches, costs: NDArray, weights: NDArray | None = None) -> NDArray:
    """Average each image's `costs`, each times the weight of the matched training feature."""
    starts = matches.queries.starts

    def sum_class(label: int) -> NDArray:
        if weights is None:
            return np.add.reduceat(costs[label], starts[:-1], dtype=np.float64)
        images = matches.get_images(label)
        return _sum_weighted_costs(costs[label], matches.indices[label], starts, weights, images)

    return (np.array(map_parallel(sum_class, range(len(costs)))) / np.diff(starts)).T


def estimate_distances(matches: Matches, euclidean: NDArray, metrics: NDArray | None) -> NDArray:
    """Scale each `euclidean` distance as `metrics` scale it on a sample of the features."""
    sample = matches.subsample(ESTIMATE_SAMPLE_SIZE)
    before, after = (LearnedDistance(each).compute(sample) for each in (None, metrics))
    return euclidean * np.divide(after, before, np.ones_like(after), where=before > 0)


def _factor_metric(metric: NDArray) -> NDArray:
    """Return the lower triangular L with LLᵀ = `metric`, which may be singular."""
    ridge = 1e-11 * np.trace(metric) + 1e-30
    return np.linalg.cholesky(metric + ridge * np.eye(len(metric)))


@jit_compile(fastmath={"reassoc", "contract"})
def _subtract_rows(queries: NDArray, database: NDArray, indices: NDArray, out: NDArray) -> None:
    """out = queries - database[indices]"""
    cast = out.dtype.type
    for j, row in enumerate(indices):
        prefetch_row(database, indices, j)
        for k in range(out.shape[1]):
            out[j, k] = cast(queries[j, k]) - cast(database[row, k])


@jit_compile(fastmath={"reassoc", "contract"})
def _compute_diagonal_costs(
    queries: NDArray, database: NDArray, indices: NDArray, diagonal: NDArray, out: NDArray
) -> None:
    """out = (queries - database[indices]) ** 2 @ diagonal"""
    cast = out.dtype.type
    for j, row in enumerate(indices):
        prefetch_row(database, indices, j)
        total = cast(0)
        for k in range(len(diagonal)):
            residual = cast(queries[j, k]) - cast(database[row, k])
            total += diagonal[k] * (residual * residual)
        out[j] = total


@jit_compile(fastmath={"reassoc", "contract"})
def _compute_squared_norms(rows: NDArray, out: NDArray) -> None:
    """out = (rows ** 2).sum(axis=1)"""
    for j in range(len(rows)):
        total = out.dtype.type(0)
        for k in range(rows.shape[1]):
            total += rows[j, k] * rows[j, k]
        out[j] = total


@jit_compile(fastmath={"reassoc", "contract"})
def _sum_weighted_costs(
    costs: NDArray, indices: NDArray, starts: NDArray, weights: NDArray, images: NDArray
) -> NDArray:
    """np.add.reduceat(costs * weights[indices], starts[:-1]), with 0 outside `images`"""
    sums = np.zeros(len(starts) - 1)
    for i in images:
        total = 0.0
        for j in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            total += costs[j] * weights[indices[j]]
        sums[i] = total
    return sums
