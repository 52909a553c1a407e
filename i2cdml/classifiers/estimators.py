"""The paper's two classifiers: NBNN, and image-to-class distance metric learning."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from i2cdml._utils.validation import (
    BOOLEAN,
    RANDOM_STATE,
    get_seed,
    require_integer,
    require_option,
    require_real,
)
from i2cdml.classifiers.base import ImageToClassClassifier
from i2cdml.classifiers.component import ComponentFit, fit_component
from i2cdml.classifiers.incremental import reindex_classes
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.learner import LearningParams, MetricLearner
from i2cdml.learning.solver import project_psd
from i2cdml.search.matching import ClassNeighborSearch


class NBNN(ImageToClassClassifier):
    """Naive-Bayes nearest neighbor (Boiman, Shechtman and Irani, 2008): equation 1.

    Parameters
    ----------
    grids : tuple of int
        A grid g lets a feature match only within its own cell of a g x g partition. The distances
        of several grids are added, which makes a spatial pyramid.
    exact : bool
        Search exactly, however large the training set. By default, large ones are searched
        approximately.

    Attributes
    ----------
    classes_ : array of shape (C,)
    train_ : FeatureSet
        The training features, without duplicates; `labels_` holds the images' class indices.

    Examples
    --------
    >>> model = NBNN().fit([[[0.0], [1.0]], [[8.0], [9.0]]], ["low", "high"])
    >>> model.predict([[[2.0], [3.0]]]).tolist()
    ['low']
    """

    def __init__(self, grids: tuple[int, ...] = (1,), exact: bool = False) -> None:
        self.grids = grids
        self.exact = exact


class I2CDML(ImageToClassClassifier):
    """Image-to-class distance metric learning (Wang, Hu and Chia, 2010): equations 2 to 8.

    If some class has over a fifth more images than another, each class's distances also get a bias
    that corrects for its size. `partial_fit` extends the matches and resumes the solver, until the
    training set has grown by half; then it validates again.

    Parameters
    ----------
    grids, exact
        As for `NBNN`. Each grid learns its own metrics and weights.
    metric : "full", "diagonal", "shared" or "euclidean"
        A Mahalanobis matrix for each class, a diagonal for each class, one matrix for all, or none.
    weights : bool
        Also learn one weight for each training feature (section 2.5).
    tradeoff : float in (0, 1]
        The paper's λ: the weight of the hinge loss against that of the positive distances.
    margin, weight_margin : float
        The margins for metrics and for weights, relative to the mean distance from a training
        image to its own class.
    max_steps : int
        The most steps that Algorithm 1 takes.
    solver : "damped" or "paper"
        Whether the steps are damped along the objective's steepest direction, or plain. With full
        metrics, "damped" learns each image against a shortlist of its 15 nearest classes.
    validate : bool
        Choose the number of steps and the strength of the weights by cross-validation on the
        training matches. Where learning does not help, the model stays Euclidean. Without it, no
        image is held out, and `predict_proba` is overconfident.
    random_state : int, RandomState or None
        Seeds the folds.
    init : array or None
        Positive semi-definite metrics to start from in place of the identity, in any shape that
        broadcasts to that of `metrics_`. With `max_steps=0` they are used as they are. A margin
        assumes that they have about the scale of the identity.

    Attributes
    ----------
    metrics_ : array of shape (grids, C, d, d), or (grids, C, d) if diagonal
    weights_ : array of shape (grids, n)
        For the rows of `train_.descriptors`.
    history_ : list of dict
        For each grid, lists of the solver's step `number`, its `objective`, and the counts of
        `violated` and `active` triplets.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> bags = [rng.normal(k % 2, 1, (20, 3)) for k in range(12)]
    >>> I2CDML().fit(bags, [0, 1] * 6).metrics_.shape
    (1, 2, 3, 3)
    """

    _constraints = ImageToClassClassifier._constraints | {
        "metric": require_option("full", "diagonal", "shared", "euclidean"),
        "weights": BOOLEAN,
        "tradeoff": require_real(0, 1, "(]"),
        "margin": require_real(0, 100, "(]"),
        "weight_margin": require_real(0, 100, "(]"),
        "max_steps": require_integer(0),
        "solver": require_option("damped", "paper"),
        "validate": BOOLEAN,
        "random_state": RANDOM_STATE,
    }
    _refit_growth = 1.5

    def __init__(
        self,
        grids: tuple[int, ...] = (1,),
        metric: str = LearningParams.metric,
        weights: bool = LearningParams.weights,
        tradeoff: float = LearningParams.tradeoff,
        margin: float = LearningParams.margin,
        weight_margin: float = LearningParams.weight_margin,
        max_steps: int = LearningParams.max_steps,
        solver: str = LearningParams.solver,
        validate: bool = LearningParams.validate,
        exact: bool = False,
        random_state: int | np.random.RandomState | None = LearningParams.random_state,
        init: ArrayLike | None = None,
    ) -> None:
        self.grids = grids
        self.metric = metric
        self.weights = weights
        self.tradeoff = tradeoff
        self.margin = margin
        self.weight_margin = weight_margin
        self.max_steps = max_steps
        self.solver = solver
        self.validate = validate
        self.exact = exact
        self.random_state = random_state
        self.init = init

    def get_learning_params(self) -> LearningParams:
        names = {field.name for field in fields(LearningParams)}
        params: dict[str, Any] = self.get_params() | {"random_state": get_seed(self.random_state)}
        return LearningParams(**{name: params[name] for name in names & params.keys()})

    def _fit_component(
        self, bank: MemoryBank, view: int, grid: int, params: LearningParams, old_bank: MemoryBank
    ) -> ComponentFit:
        init, grid_index = None, np.ravel(self.grids).tolist().index(grid)
        if self.init is not None and len(old_bank):  # the current metrics succeed `init`
            init = self._check_init(self.metrics_, old_bank)[grid_index]
            init = reindex_classes(init, old_bank.classes, bank.classes)
        elif self.init is not None:
            init = self._check_init(self.init, bank)[grid_index]
        search = ClassNeighborSearch(bank, grid, self.exact)
        return fit_component(search, params, MetricLearner(search.match_training(), bank, init))

    def _check_init(self, init: ArrayLike, bank: MemoryBank) -> NDArray:
        """Return `init` in the shape of `metrics_`."""
        width = bank.views[0].descriptors.shape[1]
        metric_shape = (width,) if self.metric == "diagonal" else (width, width)
        shape = (np.size(self.grids), len(bank.classes), *metric_shape)
        init = np.asarray(init, float)
        is_valid = self.metric != "euclidean" and np.isfinite(init).all()
        if not is_valid or init.shape != shape[-max(init.ndim, len(metric_shape)) :]:
            raise ValueError(
                f"`init` must be finite, with the last axes of {shape}, for a metric that is not "
                f"euclidean; got shape {init.shape} for metric={self.metric!r}."
            )
        metrics = np.broadcast_to(init, shape).reshape(-1, *metric_shape)
        projected = project_psd(
            metrics if self.metric == "diagonal" else (metrics + metrics.mT) / 2
        )
        if not np.allclose(projected, metrics, atol=1e-5 * np.abs(metrics).max()):
            raise ValueError("`init` must be symmetric and positive semi-definite.")
        return projected.reshape(shape)

    def _can_extend(self, bank: MemoryBank) -> bool:
        # Where validation chose no learning, a new class may change that choice.
        choices = self.chosen_["strength" if self.metric == "euclidean" else "steps"]
        has_new_classes = len(bank.classes) > len(self.classes_)
        return super()._can_extend(bank) and (all(choices) or not has_new_classes)

    def _get_leakage_reason(self) -> str:
        if self.init is not None:
            return "`init` may have been learned from the same images"
        return "" if self.validate else "validate=false holds out no image"

    @property
    def metrics_(self) -> NDArray:
        width = self.train_.descriptors.shape[1]
        identity = np.ones(width) if self.fitted_params_["metric"] == "diagonal" else np.eye(width)
        identities = np.broadcast_to(identity, (len(self.classes_), *identity.shape))
        learned = [component.distance.metrics for component in self.components_]
        return np.array([identities if metrics is None else metrics for metrics in learned])

    @property
    def weights_(self) -> NDArray:
        ones = np.ones(len(self.train_.descriptors))
        learned = [component.distance.weights for component in self.components_]
        return np.array([ones if weights is None else weights for weights in learned])

    @property
    def history_(self) -> list[dict[str, list]]:
        return [component.distance.history for component in self.components_]
