"""Late fusion: distances between global descriptors, and the weight of each distance in a sum."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

from i2cdml.beyond.encoding import normalize_rows
from i2cdml.classifiers.incremental import reindex_classes
from i2cdml.features.memory_bank import MemoryBank, compute_balanced_weights
from i2cdml.learning.class_bias import fit_class_bias
from i2cdml.learning.validation import assign_group_folds


@dataclass(frozen=True, eq=False)
class CentroidDistance:
    """The distance from some `columns` of the global descriptors to each class's centroid.

    A class has only one such vector for each image, too few for a good nearest neighbor. The
    metric is the inverse of the within-class covariance plus its mean variance, as in shrinkage
    LDA. Its square root is the identity minus `axes @ axes.T`, where `axes` has at most N columns.
    """

    columns: list[int]
    center: NDArray
    axes: NDArray
    centroids: NDArray
    class_bias: NDArray | float = 0.0

    @classmethod
    def fit(cls, descriptors: NDArray, labels: NDArray, columns: list[int]) -> Self:
        """Fit to the global `descriptors`, shape (N, G, d), of the classes `labels`."""
        rows = _concatenate_columns(descriptors, columns)
        means = compute_class_means(rows, labels)
        basis, coordinates = np.linalg.qr((rows - means[labels]).T)
        variances, rotation = np.linalg.eigh(coordinates @ coordinates.T)
        variances = variances.clip(min=0) * rows.shape[1] / (variances.sum() or 1)
        axes = (basis @ rotation * np.sqrt(1 - (1 + variances) ** -0.5)).astype(np.float32)
        distance = cls(columns, center=means.mean(axis=0), axes=axes, centroids=means)
        return distance._fit_centroids(descriptors, labels)

    def extend(self, old_classes: NDArray, bank: MemoryBank) -> Self:
        """Return this metric and bias with the centroids of `bank`, which has gained images."""
        class_bias = np.broadcast_to(self.class_bias, old_classes.shape)
        distance = replace(self, class_bias=reindex_classes(class_bias, old_classes, bank.classes))
        return distance._fit_centroids(bank.global_descriptors, bank.labels)

    def compute(self, descriptors: NDArray) -> NDArray:
        """Return squared distances between unit vectors, plus `class_bias`; shape (N, C)."""
        return 2 - 2 * self._whiten(descriptors) @ self.centroids.T + self.class_bias

    def _fit_centroids(self, descriptors: NDArray, labels: NDArray) -> Self:
        means = compute_class_means(self._whiten(descriptors), labels)
        return replace(self, centroids=normalize_rows(means))

    def _whiten(self, descriptors: NDArray) -> NDArray:
        rows = _concatenate_columns(descriptors, self.columns) - self.center
        return normalize_rows(rows - rows @ self.axes @ self.axes.T)


def _concatenate_columns(descriptors: NDArray, columns: list[int]) -> NDArray:
    return normalize_rows(descriptors[:, columns].astype(np.float64)).reshape(len(descriptors), -1)


def compute_class_means(rows: NDArray, labels: NDArray) -> NDArray:
    """Return the mean of the `rows` of each class index in `labels`, shape (C, d)."""
    is_member = labels == np.arange(labels.max() + 1)[:, None]
    return is_member @ rows / is_member.sum(axis=1, keepdims=True)


def fit_centroid_distances(bank: MemoryBank) -> list[tuple[CentroidDistance, NDArray]]:
    """Fit a distance to each global descriptor, and one to all of them concatenated.

    Each is paired with the out-of-fold distances of the training images, shape (N, C). A class's
    only group cannot be held out, so its distance to its own class is meaningless.
    """
    descriptors, labels = bank.global_descriptors, bank.labels
    indices, results = list(range(descriptors.shape[1])), []
    for columns in filter(None, [*([index] for index in indices), indices]):
        distance = CentroidDistance.fit(descriptors, labels, columns)
        out_of_fold = distance.compute(descriptors)
        for fold in assign_group_folds(bank, min_groups=2):
            training = np.delete(descriptors, fold, axis=0), np.delete(labels, fold)
            out_of_fold[fold] = CentroidDistance.fit(*training, columns).compute(descriptors[fold])
        class_bias = fit_class_bias(out_of_fold, bank)
        results.append((replace(distance, class_bias=class_bias), out_of_fold + class_bias))
    return results


def fit_fusion_weights(distances: NDArray, labels: NDArray, strength: float) -> NDArray:
    """Return a weight for each of K leave-one-out `distances`, which have shape (K, N, C).

    Each distance is scaled by its within-class standard deviation, and softmax regression then
    finds non-negative weights. Since N is small, they are shrunk towards equal weights: a
    `strength` of 0 gives those, and 1 the regression's.
    """
    # Clipping keeps a very distant class from setting the scale.
    gaps = distances - distances.min(axis=2, keepdims=True)
    gaps = np.minimum(gaps, np.quantile(gaps, 0.9, axis=(1, 2), keepdims=True))
    one_hot = np.eye(distances.shape[2])[labels]
    class_means = one_hot.T @ gaps / np.maximum(one_hot.sum(axis=0), 1)[:, None]
    scales = (gaps - class_means[:, labels]).std(axis=2).mean(axis=1)
    scales += 1e-3 * gaps.std(axis=(1, 2))
    scales[scales == 0] = np.inf if scales.any() else 1
    gaps /= scales[:, None, None]
    sample_weights = compute_balanced_weights(labels)[:, None]
    targets = sample_weights * one_hot

    def compute_loss(weights: NDArray) -> tuple[float, NDArray]:
        log_probabilities = log_softmax(-np.tensordot(weights, gaps, 1), axis=1)
        gradient = np.tensordot(gaps, targets - sample_weights * np.exp(log_probabilities), 2)
        # The L2 penalty keeps the weights finite when the classes are separable.
        return weights @ weights / 2 - np.sum(targets * log_probabilities), weights + gradient

    weights = minimize(compute_loss, np.ones(len(gaps)), jac=True, bounds=[(0, None)] * len(gaps)).x
    return (1 - strength + strength * weights / (weights.mean() or 1) + 1e-9) / scales
