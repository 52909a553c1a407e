"""Variants of the image-to-class classifiers: Local NBNN, and ablations."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import recall_score
from sklearn.utils.validation import check_is_fitted, column_or_1d

from i2cdml._utils.parallel import map_parallel
from i2cdml._utils.validation import get_seed, require_integer, require_set, validate_params
from i2cdml.baselines import encode_labels, format_curve
from i2cdml.beyond.multiview import MultiView
from i2cdml.features.feature_set import BagLike, FeatureSet, iterate_batches
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.distance import average_costs, compute_costs
from i2cdml.learning.learner import LearningParams
from i2cdml.learning.validation import TARGET_VALIDATION_SIZE
from i2cdml.search import nearest
from i2cdml.search.ivf import fit_kmeans
from i2cdml.search.matching import ClassNeighborSearch, Matches

MIN_PARTITION_COUNT = 64  # of the training images, over all classes


class Uncorrected(MultiView):
    """`MultiView` without its class bias, so that a large class attracts small classes' images."""

    def get_learning_params(self) -> LearningParams:
        return replace(super().get_learning_params(), correct_sizes=False)


class LocalNBNN(ClassifierMixin, BaseEstimator):
    """McCann and Lowe's Local NBNN (CVPR 2012): a cost is capped at that of neighbor k + 1.

    Each class is cut into partitions, and the search returns one neighbor from each. So two of a
    feature's k neighbors never come from one partition. Leave-one-out validation chooses k.

    Parameters
    ----------
    grids, exact
        As for `NBNN`.
    neighbours : tuple of int
        The values of k to try. One that reaches the number of partitions gives plain NBNN.
    random_state : int, RandomState or None
        Selects the validation images of a large training set.
    """

    _constraints = {
        name: MultiView._constraints[name] for name in ("grids", "exact", "random_state")
    } | {"neighbours": require_set(require_integer(1))}

    def __init__(
        self,
        grids: tuple[int, ...] = (4,),
        neighbours: tuple[int, ...] = (1, 3, 6, 10, 20, 40, 60, 100),
        exact: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.grids = grids
        self.neighbours = neighbours
        self.exact = exact
        self.random_state = random_state

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        """Index the training features, and choose k."""
        validate_params(self)
        bank, _ = MemoryBank().add(list(X), column_or_1d(y))
        self.classes_, labels, _ = encode_labels(bank.y, len(bank))
        per_class = math.ceil(MIN_PARTITION_COUNT / len(self.classes_))
        ranks = np.argsort(np.argsort(labels, kind="stable"))
        keys, partition_ids = np.unique(labels * per_class + ranks % per_class, return_inverse=True)
        self.class_starts_ = np.searchsorted(keys // per_class, range(len(self.classes_)))
        partitions = MemoryBank.from_features(bank.views[0], partition_ids)
        grids = np.ravel(self.grids).tolist()
        self.searches_ = [ClassNeighborSearch(partitions, grid, self.exact) for grid in grids]
        self.approximate_ = any(search.quantizers for search in self.searches_)

        rng = np.random.default_rng(get_seed(self.random_state))
        images = np.sort(rng.permutation(len(bank))[: 2 * TARGET_VALIDATION_SIZE])
        ks = np.ravel(self.neighbours).tolist()
        distances = sum(
            self._compute_distances(s.match_training(images), ks) for s in self.searches_
        )
        y_true = labels[images]  # which may lack a class
        score = partial(recall_score, y_true, labels=np.unique(y_true), average="macro")
        scores = [score(y_pred) for y_pred in np.argmin(distances, axis=2)]
        curve = format_curve(ks, scores)
        self.chosen_: dict[str, Any] = {"neighbours": ks[np.argmax(scores)], "tried": curve}
        return self

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return the nearest class of each image."""
        check_is_fitted(self)
        ks = [self.chosen_["neighbours"]]
        distances = []
        for batch in map(FeatureSet.stack, iterate_batches(X, len(self.searches_[0].bank.classes))):
            terms = [self._compute_distances(each.match(batch), ks)[0] for each in self.searches_]
            distances.append(np.sum(terms, axis=0))
        return self.classes_[np.vstack(distances).argmin(axis=1)]

    def _compute_distances(self, matches: Matches, ks: list[int]) -> NDArray:
        """Return the distances for each of `ks`, shape (len(ks), N, C)."""
        costs = compute_costs(matches)
        costs[matches.indices < 0] = costs.max()
        minima = np.array([part.min(axis=0) for part in np.split(costs, self.class_starts_[1:])])
        caps = np.sort(costs.T, axis=1)[:, np.minimum(ks, len(costs) - 1)].T
        return np.array([average_costs(matches, np.minimum(minima, cap)) for cap in caps])


class ImageToImage(ClassifierMixin, BaseEstimator):
    """Equation 1 with one training image as the pool: an ablation by Boiman et al. (CVPR 2008)."""

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        train = FeatureSet.stack(X)
        self.classes_, self.labels_, _ = encode_labels(y, len(train))
        self.pools_ = [bag.descriptors for bag in train]
        return self

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        queries = FeatureSet.stack(X)

        def compute_distances(pool: NDArray) -> NDArray:
            return np.add.reduceat(nearest(queries.descriptors, pool)[1], queries.starts[:-1])

        nearest_images = np.argmin(map_parallel(compute_distances, self.pools_), axis=0)
        return self.classes_[self.labels_[nearest_images]]


class QuantizedNBNN(ClassifierMixin, BaseEstimator):
    """NBNN on the nearest of `words` k-means centroids: an ablation by Boiman et al. (2008)."""

    _constraints = {"words": require_integer(1)}

    def __init__(self, words: int = 1000) -> None:
        self.words = words

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        validate_params(self)
        train = FeatureSet.stack(X)
        self.classes_, labels, _ = encode_labels(y, len(train))
        self.codebook_ = fit_kmeans(train.descriptors, min(self.words, len(train.descriptors)))
        word_ids, _ = nearest(train.descriptors, self.codebook_)
        word_labels = labels[train.image_ids]
        pools = [np.unique(word_ids[word_labels == label]) for label in range(len(self.classes_))]
        # Shape (C, words): the squared distance from each word to the nearest word of each class.
        self.costs_ = np.array([nearest(self.codebook_, self.codebook_[pool])[1] for pool in pools])
        return self

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        queries = FeatureSet.stack(X)
        word_ids, _ = nearest(queries.descriptors, self.codebook_)
        distances = [np.add.reduceat(costs[word_ids], queries.starts[:-1]) for costs in self.costs_]
        return self.classes_[np.argmin(distances, axis=0)]
