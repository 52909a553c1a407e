"""The one fit path, and prediction: the class at the smallest image-to-class distance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from i2cdml._utils.parallel import track_progress
from i2cdml._utils.validation import BOOLEAN, require_integer, require_set, validate_params
from i2cdml.classifiers.calibration import NEAREST_IMAGE_COUNT, Calibration
from i2cdml.classifiers.component import (
    ComponentFit,
    DistanceComponent,
    FeatureAttribution,
    fit_component,
    fit_size_effect,
)
from i2cdml.classifiers.incremental import extend_component
from i2cdml.classifiers.memory import check_memory, estimate_memory
from i2cdml.features.bag import GLOBAL_VIEW, Bag, get_view_ids
from i2cdml.features.feature_set import (
    BagLike,
    FeatureSet,
    get_interleaved_rows,
    interleave_views,
    iterate_batches,
    sample_bags,
)
from i2cdml.features.memory_bank import ChangeSet, MemoryBank, ViewEncoder
from i2cdml.learning.learner import LearningParams
from i2cdml.learning.validation import get_valid_mask
from i2cdml.search.matching import ClassNeighborSearch


@dataclass(frozen=True, eq=False)
class Answers:
    """A classifier's predictions for N images.

    Attributes
    ----------
    labels : array of shape (N,)
    distances, probabilities : arrays of shape (N, C)
    strangeness : array of shape (N,)
        The out-of-distribution score: about 0 for a typical image of a known class, and over 1
        for one in twenty of them.
    nearest_images : array of shape (N, up to 4)
        The indices of the training images that are most similar as a whole, nearest first.
    """

    labels: NDArray
    distances: NDArray
    probabilities: NDArray
    strangeness: NDArray
    nearest_images: NDArray

    @property
    def familiar(self) -> NDArray[np.bool_]:
        """Whether each image is in-distribution: its `strangeness` is at most 1."""
        return self.strangeness <= 1


class ImageToClassClassifier(ClassifierMixin, BaseEstimator):
    """The base of `NBNN`, `I2CDML` and `MultiView`.

    A model's distance is a sum of terms, weighted by `shares_`: the `components_`, one for each
    view and grid, and then any `global_distances_`. The defaults here are the paper's.
    """

    grids: tuple[int, ...]
    exact: bool
    _constraints: ClassVar[dict] = {
        "grids": require_set(require_integer(1, 1000)),
        "exact": BOOLEAN,
    }
    _refit_growth = 1.0  # `partial_fit` validates again once the bank has grown by this factor
    _pending: tuple[list, NDArray] | None = None

    bank_: MemoryBank
    changes_: ChangeSet
    components_: list[DistanceComponent]
    global_distances_: list[Any]
    shares_: NDArray
    calibration_: Calibration
    leave_one_out_: NDArray | None  # None, or NaN rows, where `left_out` must search
    fitted_params_: dict[str, Any]
    validated_count_: int  # the size of the bank when validation last ran

    def fit(self, X: Iterable[BagLike], y: ArrayLike) -> Self:
        """Train on one `Bag`, or one (m, d) array, for each image in `X`, with the labels `y`."""
        return self._partial_fit(X, y, MemoryBank(self._make_encoder()))

    def partial_fit(self, X: Iterable[BagLike], y: ArrayLike, classes: Any = None) -> Self:
        """Add images of known or new classes (section 2.4).

        An image that the model has is skipped, or is moved if its label is new. `classes` is
        optional. If it is given, the first batches may hold one class, and wait for a second.
        """
        if self.__sklearn_is_fitted__():
            return self._partial_fit(X, y, self.bank_)
        labels = column_or_1d(y)
        if self._pending:
            X, labels = [*self._pending[0], *X], np.concatenate([self._pending[1], labels])
        if classes is None or len(set(labels)) > 1:
            return self.fit(X, labels)
        self._pending = list(X), labels
        return self

    def _partial_fit(self, X: Iterable[BagLike], y: ArrayLike, old_bank: MemoryBank) -> Self:
        """Become the model of `old_bank` and the new images. A failure changes nothing."""
        validate_params(self)
        if old_bank.encoder != self._make_encoder():
            raise ValueError(
                f"The parameters of {old_bank.encoder} changed since the model was fitted. Call "
                "`fit` instead."
            )
        bags, labels = X if isinstance(X, Sequence) else list(X), column_or_1d(y, warn=True)
        class_count = len({*old_bank.classes.tolist(), *labels.tolist()})
        image_count = len(old_bank) + len(bags)
        check_memory(self._estimate_memory(sample_bags(bags, 8), image_count, class_count))
        bank, changes = old_bank.add(bags, labels)
        if len(bank.classes) < 2:
            raise ValueError(
                f"`y` must contain at least 2 classes, got 1 class: {bank.classes.tolist()}. To "
                "learn from normal images alone, use the method one-class-deep or one-class-sift."
            )
        if len(bank) == len(old_bank) and not changes.moved:
            attributes = {}
        elif len(old_bank) and not changes.moved and self._can_extend(bank):
            attributes = self._extend_model(bank)
        else:
            attributes = self._fit_model(self._group_duplicates(bank), old_bank)
        self.__dict__.update(attributes, changes_=changes)
        self.__dict__.pop("_pending", None)
        return self

    def _fit_model(self, bank: MemoryBank, old_bank: MemoryBank) -> dict[str, Any]:
        """Learn and validate everything, and return the fitted attributes."""
        params, components, fits = self.get_learning_params(), [], []
        jobs = list(product(range(len(bank.views)), np.ravel(self.grids).tolist()))
        bank.views[0].get_cells(np.max(self.grids))  # fails early if positions are missing
        for view, grid in track_progress(jobs, "Learning" if len(jobs) > 1 else ""):
            fits.append(self._fit_component(bank, view, grid, params, old_bank))
            components.append(fit_size_effect(fits[-1].component))
        global_fits = self._fit_global_distances(bank)
        global_terms = [distances for _, distances in global_fits]
        terms = np.array([fit.leave_one_out for fit in fits] + global_terms)
        shares = self._fit_shares(terms, bank)

        def fuse_corrected(distances: list[NDArray]) -> NDArray:
            corrected = [c.correct_leave_one_out(d) for c, d in zip(components, distances)]
            return np.tensordot(shares, corrected + global_terms, 1)

        calibration = Calibration.fit(
            leave_one_out=fuse_corrected([fit.leave_one_out for fit in fits]),
            out_of_fold=fuse_corrected([fit.out_of_fold for fit in fits]),
            bank=bank,
        )
        if reason := self._get_leakage_reason():
            calibration = calibration.withhold_accuracy(reason)
        return {
            "bank_": bank,
            "components_": components,
            "global_distances_": [distance for distance, _ in global_fits],
            "shares_": shares,
            "calibration_": calibration,
            "leave_one_out_": np.tensordot(shares, terms, 1),
            "fitted_params_": self._get_hyperparameters(),
            "validated_count_": len(bank),
        }

    def _extend_model(self, bank: MemoryBank) -> dict[str, Any]:
        """Extend the components to `bank`, and return the fitted attributes that change."""
        params, reason = self.get_learning_params(), "images were added since it was estimated"
        return {
            "bank_": bank,
            "components_": [extend_component(each, bank, params) for each in self.components_],
            "global_distances_": [d.extend(self.classes_, bank) for d in self.global_distances_],
            "calibration_": self.calibration_.withhold_accuracy(reason),
            "leave_one_out_": None,
        }

    def _can_extend(self, bank: MemoryBank) -> bool:
        """Return whether what validation chose still holds for the larger `bank`."""
        return (
            len(bank) < self._refit_growth * self.validated_count_
            and bank.encoder is self.bank_.encoder
            and self._get_hyperparameters() == self.fitted_params_
        )

    def _get_hyperparameters(self) -> dict[str, Any]:
        params = self.get_params() | {"grids": tuple(np.ravel(self.grids).tolist())}
        return {name: value for name, value in params.items() if name != "init"}

    def distances(self, X: Iterable[BagLike]) -> NDArray:
        """Return each image's distance to each class, shape (N, C).

        It is equation 1 or 2 divided by the image's number of features, summed over the grids.
        """
        check_is_fitted(self)
        parts = [np.empty((0, len(self.classes_)))]
        for batch in iterate_batches(X, len(self.classes_)):
            terms = self._compute_terms(self.bank_.encode(batch), unlearned=False)
            parts.append(np.tensordot(self.shares_, terms, 1)[0])
        return np.vstack(parts)

    def answers(self, X: Iterable[BagLike]) -> Answers:
        """Return the labels, distances, probabilities and out-of-distribution scores at once."""
        check_is_fitted(self)
        class_count, neighbor_count = len(self.classes_), min(NEAREST_IMAGE_COUNT, len(self.bank_))
        parts = [(np.empty((0, class_count)), np.empty(0), np.empty((0, neighbor_count), int))]
        for batch in iterate_batches(X, class_count):
            queries = self.bank_.encode(batch)
            terms = self._compute_terms(queries, unlearned=True)
            learned, unlearned = np.tensordot(self.shares_, terms, 1)
            ood_result = self.calibration_.ood_scorer.score(unlearned, queries, batch, self.bank_)
            parts.append((learned, *ood_result))
        distances, ood_scores, nearest_images = map(np.concatenate, zip(*parts))
        return Answers(
            labels=self.classes_[distances.argmin(axis=1)],
            distances=distances,
            probabilities=self.calibration_.compute_probabilities(distances, ood_scores),
            strangeness=ood_scores,
            nearest_images=nearest_images,
        )

    def decision_function(self, X: Iterable[BagLike]) -> NDArray:
        """Return minus `distances`; for two classes, the second's score minus the first's."""
        scores = -self.distances(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict_proba(self, X: Iterable[BagLike]) -> NDArray:
        """Return a calibrated softmax, flatter for out-of-distribution images; shape (N, C)."""
        return self.answers(X).probabilities

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return the nearest class of each image."""
        labels = self.distances(X).argmin(axis=1)
        return self.classes_[labels]

    def left_out(self) -> NDArray:
        """Return the training images' unlearned leave-one-out distances, shape (N, C).

        An image that is alone in its class has NaN for that class.
        """
        check_is_fitted(self)
        bank, distances = self.bank_, self.leave_one_out_
        if distances is None or not get_valid_mask(distances).all():
            terms = [each.compute_leave_one_out(np.arange(len(bank))) for each in self.components_]
            terms += [out_of_fold for _, out_of_fold in self._fit_global_distances(bank)]
            distances = np.tensordot(self.shares_, terms, 1)
        return np.where(bank.positive_mask & ~bank.has_positive[:, None], np.nan, distances)

    def attribute_features(self, bag: Bag, pair: NDArray) -> list[FeatureAttribution]:
        """Return how much nearer each term brings `bag` to the class `pair[0]` than to `pair[1]`.

        The matches are rows of `train_`. Global descriptors share their terms' gap equally.
        """
        query, attributions = self.bank_.encode([bag]), []
        feature_indices = self.bank_.encoder.get_feature_indices(bag)
        for share, component in zip(self.shares_, self.components_):
            view = component.search.view
            matches = component.search.match(query.views[view])
            first, second = share * component.distance.compute_terms(matches)[pair]
            rows = get_interleaved_rows(self.bank_.views, view, matches.indices[pair])
            gaps = (second - first) / len(first)
            attributions.append(FeatureAttribution(feature_indices[view], gaps, rows))
        if self.global_distances_:
            terms = [each.compute(query.global_descriptors)[0] for each in self.global_distances_]
            first, second = (self.shares_[len(self.components_) :] @ terms)[pair]
            features = np.flatnonzero(get_view_ids(bag) == GLOBAL_VIEW)
            gaps = np.full(len(features), (second - first) / len(features))
            attributions.append(FeatureAttribution(features, gaps, np.full((2, len(gaps)), -1)))
        return attributions

    def _compute_terms(self, queries: MemoryBank, unlearned: bool) -> NDArray:
        """Return the distances that `shares_` weights, shape (terms, 1 or 2, N, C)."""
        shape, expected = queries.global_descriptors.shape, self.bank_.global_descriptors.shape
        if shape[1] != expected[1]:
            raise ValueError(
                f"Expected {expected[1]} global descriptors per image, got {shape[1]}."
            )
        terms = [
            component.compute_distances(queries.views[component.search.view], unlearned)
            for component in self.components_
        ]
        for distance in self.global_distances_:
            terms.append(np.array([distance.compute(queries.global_descriptors)] * (1 + unlearned)))
        return np.array(terms)

    @property
    def classes_(self) -> NDArray:
        """The class labels, shape (C,)."""
        return self.bank_.classes

    @property
    def labels_(self) -> NDArray:
        """Each training image's index into `classes_`."""
        return self.bank_.labels

    @property
    def train_(self) -> FeatureSet:
        """The stored training features, image by image."""
        return interleave_views(self.bank_.views)

    @property
    def temperature_(self) -> float:
        """The temperature of the softmax in `predict_proba`."""
        return self.calibration_.temperature

    @property
    def approximate_(self) -> bool:
        """Whether any cell is large enough to be searched approximately."""
        return any(component.search.quantizers for component in self.components_)

    @property
    def has_learned_(self) -> bool:
        """Whether any component has metrics or feature weights."""
        return not all(component.distance.is_euclidean for component in self.components_)

    @property
    def chosen_(self) -> dict[str, list]:
        """What validation chose for each component."""
        return {
            "steps": [component.distance.steps for component in self.components_],
            "strength": [component.distance.strength for component in self.components_],
        }

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "bank_")

    # What subclasses override.

    def get_learning_params(self) -> LearningParams:
        """Return the hyperparameters of each component."""
        return LearningParams(metric="euclidean", correct_sizes=False)

    def _make_encoder(self) -> ViewEncoder:
        return ViewEncoder()

    def _group_duplicates(self, bank: MemoryBank) -> MemoryBank:
        return bank

    def _fit_component(
        self, bank: MemoryBank, view: int, grid: int, params: LearningParams, old_bank: MemoryBank
    ) -> ComponentFit:
        return fit_component(ClassNeighborSearch(bank, grid, self.exact, view), params)

    def _fit_global_distances(self, bank: MemoryBank) -> list[tuple[Any, NDArray]]:
        """Return distances of global descriptors, each with its out-of-fold values."""
        return []

    def _fit_shares(self, terms: NDArray, bank: MemoryBank) -> NDArray:
        return np.ones(len(terms))

    def _get_leakage_reason(self) -> str:
        """Return why the training images cannot estimate the accuracy, or "" if they can."""
        return ""

    def _estimate_memory(self, sample: list[Bag], image_count: int, class_count: int) -> int:
        descriptors = sample[0].descriptors
        feature_count = image_count * sum(map(len, sample)) // len(sample)
        sizes = image_count, feature_count, class_count, np.size(self.grids)
        params = self.get_learning_params()
        return estimate_memory(*sizes, params, descriptors.shape[1], descriptors.itemsize)
