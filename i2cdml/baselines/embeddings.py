"""Baselines on one vector per image: a linear probe, and the nearest centroid."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize
from sklearn.utils.validation import check_is_fitted

from i2cdml._utils.parallel import map_parallel
from i2cdml._utils.validation import (
    require_integer,
    require_option,
    require_real,
    require_set,
    validate_params,
)
from i2cdml.baselines import encode_labels, format_curve
from i2cdml.beyond.encoding import normalize_rows
from i2cdml.beyond.fusion import compute_class_means
from i2cdml.features.bag import Bag, get_global_descriptors
from i2cdml.features.feature_set import BagLike, FeatureSet, check_bags
from i2cdml.learning.validation import FOLD_COUNT
from i2cdml.search import nearest

TOKEN_INDICES = {"class token": [0], "mean token": [1], "both": [0, 1], "all": slice(None)}
C_VALUES = tuple(3 * 10**power for power in range(8))


class LinearProbe(ClassifierMixin, BaseEstimator):
    """Logistic regression on the L2-normalized global descriptors of `DeepTokens`.

    Cross-validation chooses among the candidates. If some class has only one image, it cannot,
    and the first of `inputs` and the middle of `c_values` are used.

    Parameters
    ----------
    inputs : tuple of "class token", "mean token", "both" and "all"
    c_values : tuple of float
        Inverses of the L2 penalty. The largest defaults are as good as no penalty.
    """

    _constraints = {
        "inputs": require_set(require_option(*TOKEN_INDICES)),
        "c_values": require_set(require_real(0, brackets="()")),
    }

    def __init__(
        self,
        inputs: tuple[str, ...] = tuple(TOKEN_INDICES),
        c_values: tuple[float, ...] = C_VALUES,
    ) -> None:
        self.inputs = inputs
        self.c_values = c_values

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        """Choose the inputs and the penalty, and fit the regression."""
        validate_params(self)
        tokens = _extract_tokens(X)
        self.classes_, _, class_sizes = encode_labels(y, len(tokens))
        self.mean_ = tokens.mean(axis=0)
        inputs, c_values = np.ravel(self.inputs).tolist(), np.ravel(self.c_values).tolist()
        fold_count = min(FOLD_COUNT, int(class_sizes.min()))
        self.linear_ = LogisticRegression(class_weight="balanced", max_iter=1000)
        self.chosen_: dict[str, Any] = {"inputs": inputs[0], "C": c_values[len(c_values) // 2]}

        def run_search(name: str) -> GridSearchCV:
            # With few images, the loss separates the candidates better than the accuracy does.
            grid = {"alpha": [1 / c for c in c_values]}
            search = GridSearchCV(
                self.linear_, grid, cv=fold_count, scoring="neg_log_loss", refit=False
            )
            return search.fit(self._select_inputs(tokens, name), y)

        with warnings.catch_warnings():  # A class may well have one image.
            warnings.filterwarnings("ignore", "The number of unique classes")
            if fold_count > 1 and len(inputs) * len(c_values) > 1:
                searches = dict(zip(inputs, map_parallel(run_search, inputs)))
                name = max(searches, key=lambda name: searches[name].best_score_)
                curve = format_curve(c_values, searches[name].cv_results_["mean_test_score"])
                self.chosen_ = {
                    "inputs": name,
                    "tried": curve,
                    "C": c_values[searches[name].best_index_],
                }
            self.linear_.set_params(alpha=1 / self.chosen_["C"])
            self.linear_.fit(self._select_inputs(tokens, self.chosen_["inputs"]), y)
        return self

    def predict_proba(self, X: Iterable[BagLike]) -> NDArray:
        """Return each class's probability, shape (N, C)."""
        check_is_fitted(self)
        inputs = self._select_inputs(_extract_tokens(X), self.chosen_["inputs"])
        return self.linear_.predict_proba(inputs)

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return the most probable class of each image."""
        labels = self.predict_proba(X).argmax(axis=1)
        return self.classes_[labels]

    def _select_inputs(self, tokens: NDArray, name: str) -> NDArray:
        centered = (tokens - self.mean_)[:, TOKEN_INDICES[name]]
        return centered.reshape(len(tokens), -1).astype(np.float32)


def _extract_tokens(X: Iterable[BagLike]) -> NDArray:
    """Return each image's global descriptors at unit norm, shape (N, G, d)."""
    tokens = np.array([get_global_descriptors(bag) for bag in check_bags(X)], float)
    if not tokens.size:
        raise ValueError("A linear probe needs global descriptors, as `DeepTokens` gives them.")
    return normalize_rows(tokens)


class NearestCentroid(ClassifierMixin, BaseEstimator):
    """Predict the class with the nearest mean embedding (Snell, Swersky and Zemel, 2017).

    An image's embedding is its first global descriptor: the class token of `DeepTokens`. Without
    one, it is the mean descriptor of each cell of a `grid` x `grid` partition. Embeddings are
    centered on the training mean and scaled to unit length, as in SimpleShot (Wang et al., 2019).
    """

    _constraints = {"grid": require_integer(1, 100)}

    def __init__(self, grid: int = 1) -> None:
        self.grid = grid

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        validate_params(self)
        embeddings = self._embed_images(X)
        self.classes_, labels, _ = encode_labels(y, len(embeddings))
        self.mean_ = embeddings.mean(axis=0)
        self.centroids_ = compute_class_means(normalize_rows(embeddings - self.mean_), labels)
        return self

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        unit = normalize_rows(self._embed_images(X) - self.mean_)
        return self.classes_[nearest(unit, self.centroids_)[0]]

    def _embed_images(self, X: Iterable[BagLike]) -> NDArray:
        return np.array([self._embed_bag(bag) for bag in check_bags(X)], float)

    def _embed_bag(self, bag: Bag) -> NDArray:
        if len(global_descriptors := get_global_descriptors(bag)):
            return global_descriptors[0]
        cells = FeatureSet.stack([bag]).get_cells(self.grid)
        membership = cells == np.arange(self.grid**2)[:, None]
        return np.ravel(normalize(membership, norm="l1") @ bag.descriptors)
