"""Baselines that pool an image's descriptors over a codebook, into one vector for a classifier."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted

from i2cdml._utils.jit import jit_compile
from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml._utils.validation import (
    get_seed,
    require_integer,
    require_real,
    require_set,
    validate_params,
)
from i2cdml.baselines import encode_labels, format_curve
from i2cdml.beyond.encoding import WhiteningEncoder, normalize_rows
from i2cdml.beyond.multiview import MultiView
from i2cdml.beyond.query_weighting import FOCUS_CANDIDATES, QueryWeighting
from i2cdml.features.feature_set import BagLike, FeatureSet, check_bags, iterate_batches
from i2cdml.learning.validation import FOLD_COUNT
from i2cdml.search import nearest
from i2cdml.search.ivf import fit_kmeans

SVM_C_VALUES = [0.3, 1, 3, 10, 100]
ITERATION_COUNT = 10  # of k-means, and of expectation-maximization
SAMPLES_PER_WORD = 100
SAMPLES_PER_COMPONENT = 150


class BagOfWords(ClassifierMixin, BaseEstimator):
    """Lazebnik, Schmid and Ponce's bag of visual words (CVPR 2006), with a spatial pyramid kernel.

    Parameters
    ----------
    grids : tuple of int
        With (1, 2, 4), the levels weigh 1/4, 1/4 and 1/2, as in their paper.
    words : tuple of int
        Codebook sizes. Cross-validation chooses one, along with the SVM's C.
    """

    _constraints = dict.fromkeys(["grids", "words"], require_set(require_integer(1)))

    def __init__(
        self, grids: tuple[int, ...] = (1, 2, 4), words: tuple[int, ...] = (200, 400, 800)
    ) -> None:
        self.grids = grids
        self.words = words

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        """Build the codebook, and train one SVM for each class against the rest."""
        validate_params(self)
        train = FeatureSet.stack(X)
        self.classes_, _, class_sizes = encode_labels(y, len(train))
        if class_sizes.min() < 2:
            raise ValueError("Bag of words needs at least 2 training images of each class, got 1.")
        svm = OneVsRestClassifier(SVC(kernel="precomputed"))
        fold_count = min(FOLD_COUNT, int(class_sizes.min()))
        best_score = -np.inf
        for size in np.ravel(self.words).clip(max=len(train.descriptors)):
            codebook = fit_kmeans(train.descriptors, int(size), ITERATION_COUNT, SAMPLES_PER_WORD)
            histograms = self._compute_histograms(train, codebook)
            candidates = {"estimator__C": SVM_C_VALUES}
            search = GridSearchCV(svm, candidates, cv=fold_count, scoring="balanced_accuracy")
            search.fit(_intersect_histograms(histograms, histograms), y)
            if search.best_score_ > best_score:
                best_score, self.svm_ = search.best_score_, search.best_estimator_
                self.codebook_, self.histograms_ = codebook, histograms
        return self

    def decision_function(self, X: Iterable[BagLike]) -> NDArray:
        """Return the SVMs' scores."""
        kernel = self._compute_kernel(X)
        return self.svm_.decision_function(kernel)

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return the class whose SVM scores highest."""
        kernel = self._compute_kernel(X)
        return self.svm_.predict(kernel)

    def _compute_kernel(self, X: Iterable[BagLike]) -> NDArray:
        check_is_fitted(self)
        batches = map(FeatureSet.stack, iterate_batches(X, 1))
        histograms = (self._compute_histograms(batch, self.codebook_) for batch in batches)
        return np.vstack([_intersect_histograms(part, self.histograms_) for part in histograms])

    def _compute_histograms(self, features: FeatureSet, codebook: NDArray) -> NDArray[np.float32]:
        word_ids, _ = nearest(features.descriptors, codebook)
        level_weights = np.maximum(np.ravel(self.grids), 2)
        levels = []
        for grid, weight in zip(np.ravel(self.grids).tolist(), level_weights / level_weights.sum()):
            counts = np.zeros((len(features), grid**2, len(codebook)), np.float32)
            bins = features.image_ids, features.get_cells(grid), word_ids
            np.add.at(counts, bins, np.float32(weight))
            levels.append(counts.reshape(len(features), -1))
        return np.hstack(levels) / features.sizes.astype(np.float32)[:, None]


def _intersect_histograms(left: NDArray, right: NDArray) -> NDArray:
    batches = make_batch_slices(len(left), 16)
    return np.vstack(map_parallel(lambda rows: _sum_minima(left[rows], right), batches))


@jit_compile(fastmath={"reassoc", "contract"})
def _sum_minima(left: NDArray, right: NDArray) -> NDArray:
    """np.minimum(left[:, None], right).sum(axis=2)"""
    out = np.empty((len(left), len(right)))
    for j in range(len(right)):
        for i in range(len(left)):
            total = np.float32(0)
            for k in range(left.shape[1]):
                total += left[i, k] if left[i, k] < right[j, k] else right[j, k]
            out[i, j] = total
    return out


class DiagonalMixture(NamedTuple):
    """A Gaussian mixture: K `priors`, with `means` and `precisions` of shape (K, d).

    scikit-learn's takes many times as long to fit, which the book's records cannot afford.
    """

    priors: NDArray
    means: NDArray
    precisions: NDArray

    @classmethod
    def fit(cls, rows: NDArray, count: int, seed: int) -> Self:
        """Fit `count` components to a sample of `rows` by expectation-maximization from k-means."""
        rows = rows[
            np.random.default_rng(seed).permutation(len(rows))[: SAMPLES_PER_COMPONENT * count]
        ]
        centroids = fit_kmeans(rows, min(count, len(rows)), ITERATION_COUNT, SAMPLES_PER_COMPONENT)
        means = np.unique(centroids, axis=0)
        variance = 1 + nearest(rows, means)[1].mean() / rows.shape[1]
        priors = np.full(len(means), 1 / len(means))
        mixture = cls(priors, means.astype(float), precisions=np.full(means.shape, 1 / variance))
        for _ in range(ITERATION_COUNT):
            mixture = mixture.run_em_step(rows)
        return mixture

    def run_em_step(self, rows: NDArray) -> Self:
        """Return the mixture after one iteration of expectation-maximization."""
        total, first, second = (moment.astype(float) for moment in self.compute_moments(rows))
        means = first / total
        # The descriptors are integers, so a variance under 1 would be an artifact.
        variances = (second / total - means**2).clip(min=0) + 1
        return type(self)(priors=total[:, 0] / total.sum(), means=means, precisions=1 / variances)

    def compute_moments(self, rows: NDArray, weights: NDArray | float = 1.0) -> list[NDArray]:
        """Return the posterior-weighted sums of 1, x and x²: (K, 1), (K, d) and (K, d)."""
        priors, means, precisions = self
        x = rows.astype(np.float32)
        powers = np.hstack([np.ones((len(x), 1), np.float32), x, x * x])
        constants = np.log(priors) + (np.log(precisions) - means**2 * precisions).sum(axis=1) / 2
        coefficients = np.column_stack([constants, means * precisions, -precisions / 2])
        logits = powers @ coefficients.T.astype(np.float32)
        # The floor keeps the products clear of denormal numbers, which are very slow.
        posteriors = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -40))
        posteriors *= (weights / posteriors.sum(axis=1))[:, None]
        return np.split(posteriors.T @ powers, [1, 1 + x.shape[1]], axis=1)

    def compute_fisher_vector(self, rows: NDArray, weights: NDArray | float = 1.0) -> NDArray:
        """Return the gradients for the means and standard deviations, power- and L2-normalized."""
        total, first, second = self.compute_moments(rows, weights)
        priors, means, precisions = (parameter.astype(np.float32) for parameter in self)
        mean_gradients = (first - total * means) * np.sqrt(precisions)
        squared_deviations = second - (2 * first - total * means) * means
        std_gradients = (squared_deviations * precisions - total) / 2**0.5
        gradients = np.hstack([mean_gradients, std_gradients]) / np.sqrt(priors)[:, None]
        return normalize_rows(np.copysign(np.sqrt(np.abs(gradients)), gradients).ravel())


class FisherVectors(ClassifierMixin, BaseEstimator):
    """Perronnin, Sánchez and Mensink's Fisher vectors (ECCV 2010), on `best-sift`'s descriptors.

    Leave-one-out validation chooses the penalty of a ridge classifier, and a center prior.

    Parameters
    ----------
    grids : tuple of int
        Each cell of each grid has a vector for each view.
    components : int
        Gaussians in each view's mixture.
    dimensions, whitening, position_weight
        As for `MultiView`.
    balancing : float
        Each class's score is divided by its number of images to this power.
    random_state : int, RandomState or None
        Selects the descriptors that the mixtures are fitted to.
    """

    _constraints = {
        name: MultiView._constraints[name]
        for name in ("grids", "dimensions", "whitening", "position_weight", "random_state")
    } | {"components": require_integer(1), "balancing": require_real(0)}

    def __init__(
        self,
        grids: tuple[int, ...] = (1,),
        components: int = 256,
        dimensions: int = 62,
        whitening: float = 0.8,
        position_weight: float = 1.3,
        balancing: float = 0.75,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.grids = grids
        self.components = components
        self.dimensions = dimensions
        self.whitening = whitening
        self.position_weight = position_weight
        self.balancing = balancing
        self.random_state = random_state

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        """Fit a mixture to each view, and a classifier to the Fisher vectors."""
        validate_params(self)
        bags = list(check_bags(X))
        self.classes_, labels, class_sizes = encode_labels(y, len(bags))
        encoder = WhiteningEncoder(self.dimensions, self.whitening, self.position_weight)
        self.encoder_ = encoder.fit(bags[-1:], earlier_bags=bags[:-1])  # which are not subsampled
        views = self.encoder_.transform(bags)
        seed = get_seed(self.random_state)
        self.mixtures_ = map_parallel(
            lambda view: DiagonalMixture.fit(view.descriptors, self.components, seed), views
        )
        best_error = np.inf
        for focus in FOCUS_CANDIDATES:
            coefficients, error, chosen = self._fit_ridge(views, labels, focus)
            if error >= best_error:
                break
            best_error, self.chosen_ = error, chosen
            # Sample weights would change nothing, since the regression fits every image exactly.
            self.coef_ = (coefficients / class_sizes**self.balancing).astype(np.float32)
        return self

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return the class with the highest score."""
        check_is_fitted(self)
        batches = map(self.encoder_.transform, iterate_batches(X, 8))
        scores = [self._encode(views, self.chosen_["focus"]) @ self.coef_ for views in batches]
        return self.classes_[np.vstack(scores).argmax(axis=1)]

    def _fit_ridge(
        self, views: list[FeatureSet], labels: NDArray, focus: float
    ) -> tuple[NDArray, float, dict[str, Any]]:
        """Return the coefficients, their leave-one-out squared error, and what was chosen."""
        # The vectors are far longer than they are many, so the regression works in their span.
        vectors = self._encode(views, focus)
        eigenvalues, axes = np.linalg.eigh((vectors @ vectors.T).astype(np.float64))
        axes = axes[:, eigenvalues > 1e-5 * eigenvalues[-1]]
        singular_values = np.sqrt(eigenvalues[-axes.shape[1] :])
        penalties = np.logspace(-5, 1, 13) * len(views) * np.size(self.grids)
        ridge = RidgeCV(penalties, fit_intercept=False, store_cv_results=True)
        ridge.fit(axes * singular_values, np.eye(len(self.classes_))[labels])
        errors = ridge.cv_results_.mean(axis=(0, 1))
        dual = (axes / singular_values) @ ridge.coef_.T
        curve = format_curve(penalties, -errors)
        chosen = {"focus": focus, "penalty": float(ridge.alpha_), "tried": curve}
        return vectors.T @ dual.astype(np.float32), errors.min(), chosen

    def _encode(self, views: list[FeatureSet], focus: float) -> NDArray[np.float32]:
        """Return each image's concatenated Fisher vectors, of every view, grid and cell."""
        grids = np.ravel(self.grids).tolist()
        width = sum(2 * mixture.means.size for mixture in self.mixtures_) * np.square(grids).sum()
        vectors = np.empty((len(views[0]), width), np.float32)

        def encode_image(image: int) -> None:
            parts = []
            for view, mixture in zip(views, self.mixtures_):
                features = FeatureSet.stack([view[image]])
                cost_stds = np.ones(len(features.descriptors))
                weights = QueryWeighting(focus=focus).compute_weights(features, cost_stds)
                for grid in grids:
                    for in_cell in features.get_cells(grid) == np.arange(grid**2)[:, None]:
                        rows = features.descriptors[in_cell]
                        parts.append(mixture.compute_fisher_vector(rows, weights[in_cell]) / grid)
            vectors[image] = np.concatenate(parts)

        map_parallel(encode_image, range(len(vectors)), "Fisher vectors")
        return vectors
