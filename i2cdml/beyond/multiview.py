"""The classifier of `best-sift` and `best-deep`: the paper's method on each view, then fusion."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.validation import BOOLEAN, get_seed, require_integer, require_real
from i2cdml.beyond.duplicates import find_duplicate_groups, get_exclusion_groups
from i2cdml.beyond.encoding import INT8_TARGET_NORM, WhiteningEncoder
from i2cdml.beyond.fusion import fit_centroid_distances, fit_fusion_weights
from i2cdml.beyond.query_weighting import WeightedSearch
from i2cdml.classifiers.base import ImageToClassClassifier
from i2cdml.classifiers.component import ComponentFit, DistanceComponent, fit_component
from i2cdml.classifiers.estimators import I2CDML
from i2cdml.classifiers.memory import estimate_memory
from i2cdml.features.bag import Bag, get_view_ids
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.learner import LearningParams, MetricLearner

SHARED_PARAMS = "grids", "exact", "metric", "weights", "margin", "random_state"


class MultiView(ImageToClassClassifier):
    """One image-to-class distance for each view of the bags, and a learned weighted sum of them.

    Each view is whitened and searched separately. Global descriptors, if the bags have any, add
    their distance to each class's centroid. Near-duplicate training images never match each other,
    and imbalanced classes get a bias, as in `I2CDML`.

    It keeps only the whitened features, unless they are very few, and no training matches.
    `partial_fit` keeps the whitening and the metrics, and adds the new images to the indexes and
    the centroids, where they count at once. It learns again when the training set has grown by a
    fifth, or when an image is moved.

    Parameters
    ----------
    grids, exact, metric, weights, margin, random_state
        As for `I2CDML`. Positions are part of the descriptors, so one cell is usually best.
    dimensions : int
        The most principal components that a view keeps.
    whitening : float from 0 to 1
        The whitening power: 0 keeps the components' variances, and 1 equalizes them.
    position_weight : float from 0 to 2
        The distance across the whole image, relative to descriptors of unit norm.
    merging : float from 0 to 1
        The fusion strength: 0 weights the views equally, and 1 by softmax regression on their
        leave-one-out distances.
    emphasis : bool
        Query weighting: choose by leave-one-out validation, for each view, how much more a query's
        central features weigh, and how much less those whose costs vary most.

    Attributes
    ----------
    shares_ : array
        The fusion weight of each view and grid, then of each distance of global descriptors.

    Examples
    --------
    >>> from i2cdml import RichSIFT, load_dataset
    >>> train, test = load_dataset("demo").split(train=3, test=1)
    >>> bags = RichSIFT(step=48).transform(train.images)
    >>> MultiView().fit(bags, train.labels).shares_.shape
    (6,)
    """

    _constraints = {name: I2CDML._constraints[name] for name in SHARED_PARAMS} | {
        "dimensions": require_integer(1),
        "whitening": require_real(0, 1),
        "position_weight": require_real(0, 2),
        "merging": require_real(0, 1),
        "emphasis": BOOLEAN,
    }
    _refit_growth = 1.2

    def __init__(
        self,
        grids: tuple[int, ...] = (1,),
        metric: str = "full",
        weights: bool = True,
        margin: float = LearningParams.margin,
        dimensions: int = 62,
        whitening: float = 0.8,
        position_weight: float = 1.3,
        merging: float = 0.5,
        exact: bool = False,
        random_state: int | np.random.RandomState | None = LearningParams.random_state,
        emphasis: bool = True,
    ) -> None:
        self.grids = grids
        self.metric = metric
        self.weights = weights
        self.margin = margin
        self.dimensions = dimensions
        self.whitening = whitening
        self.position_weight = position_weight
        self.merging = merging
        self.exact = exact
        self.random_state = random_state
        self.emphasis = emphasis

    def level_distances(self, bags: list[Bag], unlearned: bool = False) -> NDArray:
        """Return the distances that `shares_` weights, shape (terms, 1 or 2, N, C).

        The second axis has the learned distances, and then the `unlearned` ones if asked.
        """
        return self._compute_terms(self.bank_.encode(bags), unlearned)

    @property
    def chosen_(self) -> dict[str, list]:
        """What validation chose for each component."""
        searches: list[Any] = [component.search for component in self.components_]
        return super().chosen_ | {
            "evenness": [search.weighting.evenness for search in searches],
            "focus": [search.weighting.focus for search in searches],
            "shares": [float(f"{share:.4g}") for share in self.shares_],
        }

    def get_learning_params(self) -> LearningParams:
        seed = get_seed(self.random_state)
        return LearningParams(self.metric, self.weights, margin=self.margin, random_state=seed)

    def _make_encoder(self) -> WhiteningEncoder:
        return WhiteningEncoder(self.dimensions, self.whitening, self.position_weight)

    def _group_duplicates(self, bank: MemoryBank) -> MemoryBank:
        duplicate_ids = find_duplicate_groups(bank.image_records)
        group_ids = get_exclusion_groups(duplicate_ids, bank.labels)
        return replace(bank, duplicate_ids=duplicate_ids, group_ids=group_ids)

    def _fit_component(
        self, bank: MemoryBank, view: int, grid: int, params: LearningParams, old_bank: MemoryBank
    ) -> ComponentFit:
        search = WeightedSearch(bank, grid, self.exact, view)
        matches = search.fit_weighting() if self.emphasis else search.match_training()
        fit = fit_component(search, params, MetricLearner(matches, bank))
        compact = DistanceComponent(search, fit.component.distance.reduce_precision())
        return fit._replace(component=compact)

    def _fit_global_distances(self, bank: MemoryBank) -> list[tuple[Any, NDArray]]:
        return fit_centroid_distances(bank)

    def _fit_shares(self, terms: NDArray, bank: MemoryBank) -> NDArray:
        mask = bank.has_positive
        if mask.any():
            return fit_fusion_weights(terms[:, mask], bank.labels[mask], self.merging)
        # With one image per class, only the norms of the vectors are known.
        is_local = np.arange(len(terms)) < len(bank.views) * np.size(self.grids)
        return np.where(is_local, 1.0, INT8_TARGET_NORM**2)

    def _estimate_memory(self, sample: list[Bag], image_count: int, class_count: int) -> int:
        """All views are stored, but only one at a time is searched and learned."""
        view_ids = np.concatenate([get_view_ids(bag) for bag in sample])
        counts = np.unique_counts(view_ids).counts * image_count // len(sample)
        width = min(self.dimensions, sample[0].descriptors.shape[1]) + 2
        sizes = image_count, int(counts.max()), class_count, 0
        learning_bytes = estimate_memory(*sizes, self.get_learning_params(), width)
        return int(counts.sum()) * (width + 24) + learning_bytes
