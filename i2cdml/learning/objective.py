"""The large-margin problem: its triplets (equation 5), objective (6) and gradient (7 and 8)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.jit import jit_compile
from i2cdml._utils.parallel import map_parallel
from i2cdml.features.memory_bank import MemoryBank, compute_balanced_weights
from i2cdml.learning.distance import compute_residuals, estimate_distances
from i2cdml.search.matching import Matches

MAX_CACHE_BYTES = 2**30  # for the Gram matrices, unless four per image need more
ACTIVE_SET_TOLERANCE = 0.06  # the distance from the margin, relative to the positive distance


@dataclass(frozen=True, eq=False)
class Triplets:
    """Each anchor image i should be nearer to its class p than to another class n, by `margin`.

    An image has one class, so the triplet (i, p, n) is the entry (i, n) of an (N, C) array. The
    images in `held_out` are not anchors. A class of one group has no positive distance, and is in
    no triplet, since it could only be pushed away. `class_bias` is added to the distances.
    """

    bank: MemoryBank
    margin: float
    held_out: NDArray | None = None
    class_bias: NDArray | float = 0.0

    @property
    def positive_mask(self) -> NDArray[np.bool_]:
        """The pairs (i, p)."""
        return self.bank.positive_mask

    @cached_property
    def anchor_weights(self) -> NDArray:
        """The class-balanced weight of each image as an anchor. In a balanced set it is 1."""
        is_anchor = self.bank.has_positive
        if self.held_out is not None:
            is_anchor[self.held_out] = False
        return compute_balanced_weights(self.bank.labels, is_anchor)

    @cached_property
    def negative_mask(self) -> NDArray[np.bool_]:
        """The pairs (i, n) that form a triplet."""
        is_anchor = self.anchor_weights > 0
        return is_anchor[:, None] & (self.bank.class_sizes > 1) & ~self.positive_mask

    def compute_violations(self, distances: NDArray) -> NDArray:
        """Return by how much each pair violates equation 5; negative where it is satisfied."""
        distances = distances + self.class_bias
        return self.margin + distances[self.positive_mask][:, None] - distances

    def compute_slacks(self, distances: NDArray) -> NDArray:
        """Return the hinge losses ξ of equation 6."""
        return np.where(self.negative_mask, self.compute_violations(distances).clip(min=0), 0)

    def compute_loss(self, distances: NDArray, tradeoff: float) -> float:
        """Return equation 6, where `tradeoff` is λ."""
        hinge_losses = self.compute_slacks(distances).sum(axis=1)
        losses = (1 - tradeoff) * distances[self.positive_mask] + tradeoff * hinge_losses
        return float(self.anchor_weights @ losses)

    def compute_coefficients(self, multipliers: NDArray) -> NDArray:
        """Rewrite Σ multiplier · (positive - negative distance) as Σ coefficient · distance."""
        return self.positive_mask * multipliers.sum(axis=1, keepdims=True) - multipliers


def get_cache_capacity(image_count: int, class_count: int, entry_count: int) -> int:
    """Return how many Gram matrices of `entry_count` stored entries the cache holds."""
    affordable_count = max(MAX_CACHE_BYTES // (4 * entry_count), 4 * image_count)
    return min(image_count * class_count, affordable_count)


class GramCache:
    """The precomputed ΔXᵀΔX of section 2.3, for the active set of section 2.4.

    The active (image, class) pairs are those within `tolerance` of the margin, up to an average
    of `shortlist_size` per image. Each matrix is stored as a triangle, or as a `diagonal`. It is
    divided by its image's feature count and by `scale`, the mean positive `euclidean` distance, so
    that a margin is independent of units.
    """

    def __init__(
        self,
        matches: Matches,
        euclidean: NDArray,
        scale: float,
        diagonal: bool,
        tolerance: float,
        shortlist_size: int,
    ) -> None:
        self.matches, self.diagonal, self.tolerance = matches, diagonal, tolerance
        self.euclidean, self.scale = euclidean / scale, scale

        width = matches.database.shape[1]
        identity = np.ones(width) if diagonal else np.eye(width)
        self.identity = np.repeat(identity[None], len(matches.indices), axis=0)
        flat_indices = np.arange(identity.size).reshape(identity.shape)
        self.pack_indices, self.unpack_indices, self.multiplicities = np.unique(
            np.minimum(flat_indices, flat_indices.T), return_inverse=True, return_counts=True
        )
        entry_count = len(self.pack_indices)
        capacity = get_cache_capacity(len(euclidean), shortlist_size, entry_count)
        self.table = np.empty((capacity, entry_count), np.float32)
        self.slots = np.full(euclidean.shape, -1)  # each pair's row of `table`

    @property
    def active_mask(self) -> NDArray[np.bool_]:
        """Which pairs have a cached matrix, shape (N, C)."""
        return self.slots >= 0

    def compute_distances(self, metrics: NDArray) -> NDArray:
        """Return equation 4 as tr(M ΔXᵀΔX) for the active pairs, and infinity for the others."""
        distances = np.full(self.slots.shape, np.inf)

        def fill_class(label: int) -> None:
            images = np.flatnonzero(self.slots[:, label] >= 0)
            packed = metrics[label].take(self.pack_indices) * self.multiplicities
            slots = self.slots[images, label]
            distances[images, label] = _dot_rows(self.table, slots, packed.astype(np.float32))

        map_parallel(fill_class, range(len(metrics)))
        return distances

    def sum_grams(self, coefficients: NDArray) -> NDArray:
        """Return Σᵢ coefficients[i, c] · ΔXᵀΔX for each class c. Inactive pairs must have 0."""

        def sum_class(label: int) -> NDArray:
            images = np.flatnonzero(coefficients[:, label])
            packed = _sum_rows(coefficients[images, label], self.table, self.slots[images, label])
            return packed.take(self.unpack_indices)

        return np.array(map_parallel(sum_class, range(coefficients.shape[1])))

    def update_active_set(self, metrics: NDArray, triplets: Triplets) -> NDArray:
        """Activate the pairs nearest to the margin under `metrics`, and return all distances.

        The distances of inactive pairs are estimates.
        """
        estimates = self.euclidean
        if not self.active_mask.all() and not np.array_equal(metrics, self.identity):
            estimates = estimate_distances(self.matches, self.euclidean, metrics)
        distances = np.where(self.active_mask, self.compute_distances(metrics), estimates)
        positive = distances[triplets.positive_mask][:, None]
        priorities = triplets.compute_violations(distances) + self.tolerance * positive
        priorities[triplets.positive_mask] = np.inf
        ranked = np.argsort(-priorities, axis=None)
        ranked = ranked[((priorities >= 0) | self.active_mask).flat[ranked]]
        kept, evicted = np.split(ranked, [len(self.table)])
        self.slots.flat[evicted] = -1
        new_pairs = kept[self.slots.flat[kept] < 0]
        if not len(new_pairs):
            return distances
        free_slots = np.setdiff1d(np.arange(len(self.table)), self.slots)
        self.slots.flat[new_pairs] = free_slots[: len(new_pairs)]
        images, labels = np.unravel_index(new_pairs, self.slots.shape)
        map_parallel(lambda label: self._fill(images[labels == label], label), np.unique(labels))
        return np.where(self.active_mask, self.compute_distances(metrics), estimates)

    def _fill(self, images: NDArray, label: int) -> None:
        for image in images:
            rows = self.matches.queries.get_rows(image)
            delta = compute_residuals(self.matches, rows, label)
            if self.matches.query_weights is not None:
                delta *= np.sqrt(self.matches.query_weights[rows, None])
            gram = np.einsum("jk,jk->k", delta, delta) if self.diagonal else delta.T @ delta
            packed = gram.take(self.pack_indices)
            self.table[self.slots[image, label]] = packed / (len(delta) * self.scale)


@dataclass(frozen=True, eq=False)
class Iterate:
    """Some metrics, with the training distances and the objective's value under them."""

    metrics: NDArray
    distances: NDArray
    value: float


@dataclass(frozen=True, eq=False)
class Gradient:
    """The matrices of equation 7, and the coefficient of each pair's ΔXᵀΔX in them."""

    matrices: NDArray
    coefficients: NDArray


@dataclass(frozen=True, eq=False)
class Objective:
    """Equation 6 over the active pairs of `grams`, where `tradeoff` is λ."""

    grams: GramCache
    triplets: Triplets
    tradeoff: float

    def evaluate(self, metrics: NDArray) -> Iterate:
        """Return the iterate at `metrics`."""
        distances = self.grams.compute_distances(metrics)
        return Iterate(metrics, distances, self.triplets.compute_loss(distances, self.tradeoff))

    def compute_gradient(self, iterate: Iterate, previous: Gradient | None = None) -> Gradient:
        """Return equation 7, or equation 8 if the `previous` iterate's gradient is given."""
        is_violated = self.triplets.compute_slacks(iterate.distances) > 0
        push = self.triplets.compute_coefficients(is_violated.astype(float))
        coefficients = (1 - self.tradeoff) * self.triplets.positive_mask + self.tradeoff * push
        coefficients *= self.triplets.anchor_weights[:, None]
        if previous is None:
            return Gradient(self.grams.sum_grams(coefficients), coefficients)
        change = self.grams.sum_grams(coefficients - previous.coefficients)
        return Gradient(previous.matrices + change, coefficients)

    def compute_dominant_direction(self) -> NDArray:
        """Return the mean ΔXᵀΔX of the positive pairs, at unit norm."""
        coefficients = self.triplets.positive_mask * self.triplets.anchor_weights[:, None]
        total = self.grams.sum_grams(coefficients).sum(axis=0)
        return total / (np.linalg.norm(total) or 1)


@jit_compile(fastmath={"reassoc", "contract"})
def _dot_rows(table: NDArray, rows: NDArray, vector: NDArray) -> NDArray:
    """table[rows] @ vector"""
    out = np.empty(len(rows))
    for j, row in enumerate(rows):
        out[j] = np.dot(table[row], vector)
    return out


@jit_compile(fastmath={"reassoc", "contract"})
def _sum_rows(coefficients: NDArray, table: NDArray, rows: NDArray) -> NDArray:
    """coefficients @ table[rows]"""
    out = np.zeros(table.shape[1])
    for j, row in enumerate(rows):
        for k in range(len(out)):
            out[k] += coefficients[j] * table[row, k]
    return out
