"""Fit a `LearnedDistance`: first the class bias, then the metrics, then the feature weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.parallel import track_progress
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.class_bias import fit_class_bias
from i2cdml.learning.distance import LearnedDistance, average_costs, estimate_distances
from i2cdml.learning.objective import ACTIVE_SET_TOLERANCE, GramCache, Iterate, Objective, Triplets
from i2cdml.learning.solver import SolverState, is_checkpoint, run_projected_gradient
from i2cdml.learning.validation import assemble_out_of_fold, make_folds, select_candidate
from i2cdml.learning.weights import learn_weights
from i2cdml.search.matching import Matches

WEIGHT_STRENGTHS = (0.0, 0.25, 0.5, 1.0)  # interpolate between 1 and the learned weights


@dataclass(frozen=True)
class LearningParams:
    """The hyperparameters of one distance. `I2CDML` documents and validates all but the last two.

    `correct_sizes` adds a class bias where the classes are imbalanced. With full metrics, each
    image is learned against a shortlist of `max_shortlist_size` near classes, its own included.
    """

    metric: str = "full"
    weights: bool = False
    tradeoff: float = 1.0
    margin: float = 0.02
    weight_margin: float = 0.12
    max_steps: int = 40
    solver: str = "damped"
    validate: bool = True
    random_state: int = 0
    correct_sizes: bool = True
    max_shortlist_size: int = 15

    def get_shortlist_size(self, class_count: int) -> int:
        """Return the classes per image that learning considers. The paper's solver takes all.

        Under a weaker `metric` than "full", a shortlist can cost several points of accuracy.
        """
        uses_shortlist = self.metric == "full" and self.solver != "paper"
        return min(class_count, self.max_shortlist_size) if uses_shortlist else class_count

    @property
    def learns(self) -> bool:
        """Whether fitting needs the matches of all training images."""
        return self.correct_sizes or self.weights or self.metric != "euclidean"


@dataclass(frozen=True, eq=False)
class FitResult:
    """A learned distance, with the `out_of_fold` distances of the training images.

    Those are NaN for images in no fold, and None if nothing was learned or validated. `folds` pairs
    each fold's images with the metrics that were learned without them.
    """

    distance: LearnedDistance
    out_of_fold: NDArray | None
    folds: list[tuple[NDArray, NDArray | None]]


class MetricLearner:
    """Fits distances to the leave-one-out `matches` of `bank`, from the metrics `init`.

    None stands for the identity. Fits that differ only in their weights share their metrics.
    """

    def __init__(self, matches: Matches, bank: MemoryBank, init: NDArray | None = None) -> None:
        self.matches, self.bank, self.init = matches, bank, init
        self._metric_fits: dict[LearningParams, FitResult] = {}

    def fit(self, params: LearningParams) -> FitResult:
        """Learn a distance, as far as cross-validation supports it."""
        key = replace(params, weights=False, weight_margin=1)
        if key not in self._metric_fits:
            self._metric_fits[key] = self._fit_metrics(params)
        result = self._metric_fits[key]
        return self._fit_weights(result, params) if params.weights else result

    def resume(
        self, previous: LearnedDistance, params: LearningParams, has_new_classes: bool
    ) -> LearnedDistance:
        """Continue from `init` (section 2.4), with the `steps` and `strength` of `previous`."""
        distance = replace(previous, weights=None, class_bias=self._fit_class_bias(params))
        if self.init is not None:
            # Known classes move little, so they need fewer steps and a smaller active set.
            steps = previous.steps if has_new_classes else -(-previous.steps // 4)
            tolerance = ACTIVE_SET_TOLERANCE / (1 if has_new_classes else 3)
            metrics, history = self._solve(self._make_grams(params, tolerance), params, steps)
            distance = replace(distance, metrics=metrics, history=history)
        return self._apply_weights(distance, params)

    @cached_property
    def euclidean(self) -> NDArray:
        """The training images' distances under equation 1."""
        return LearnedDistance().compute(self.matches)

    def _fit_class_bias(self, params: LearningParams) -> NDArray | float:
        return fit_class_bias(self.euclidean, self.bank) if params.correct_sizes else 0.0

    def _fit_metrics(self, params: LearningParams) -> FitResult:
        folds = make_folds(self.bank, params.random_state) if params.validate else []
        initial = LearnedDistance(metrics=self.init, class_bias=self._fit_class_bias(params))
        result = FitResult(initial, out_of_fold=None, folds=[(fold, self.init) for fold in folds])
        if params.metric == "euclidean":
            return result
        if params.validate and not folds:  # no step will be taken, so no Gram matrix is needed
            history = self._compute_initial_history(initial, params)
            return replace(result, distance=replace(initial, history=history))
        grams = self._make_grams(params, ACTIVE_SET_TOLERANCE)
        if folds:
            result = self._select_steps(grams, params, result)
        steps = result.distance.steps if params.validate else params.max_steps
        metrics, history = self._solve(grams, params, steps)
        distance = replace(initial, steps=steps, history=history)
        return replace(result, distance=replace(distance, metrics=metrics) if steps else distance)

    def _compute_initial_history(
        self, initial: LearnedDistance, params: LearningParams
    ) -> dict[str, list]:
        scale = self.bank.compute_mean_positive(self.euclidean)
        triplets = Triplets(self.bank, params.margin, class_bias=initial.class_bias / scale)
        distances = self.euclidean
        if self.init is not None:
            distances = LearnedDistance(self.init).compute(self.matches)
        return {
            "number": [0],
            "objective": [triplets.compute_loss(distances / scale, params.tradeoff)],
            "violated": [int((triplets.compute_slacks(distances / scale) > 0).sum())],
            "active": [0],
        }

    def _select_steps(
        self, grams: GramCache, params: LearningParams, initial: FitResult
    ) -> FitResult:
        """Early stopping: run the solver without each fold, and select the best checkpoint."""
        folds, runs = [fold for fold, _ in initial.folds], []
        for fold in folds:
            states = self._run_solver(grams, params, params.max_steps, fold)
            runs.append([state for state in states if state.is_checkpoint])
        last_step = max(run[-1].step for run in runs)
        checkpoints = [*filter(is_checkpoint, range(last_step + 1)), params.max_steps]

        def get_iterates(step: int) -> list[Iterate]:  # a run that ended early keeps its last
            return [[state for state in run if state.step <= step][-1].best for run in runs]

        def get_out_of_fold(step: int) -> NDArray:
            distances = [iterate.distances for iterate in get_iterates(step)]
            return (
                assemble_out_of_fold(distances, folds) * grams.scale + initial.distance.class_bias
            )

        candidates = [get_out_of_fold(step) for step in checkpoints]
        best = select_candidate(candidates, self.bank.labels, prefer_last=True)
        steps = checkpoints[best]
        if steps == 0:
            return initial
        metrics = [self._impute_singletons(iterate.metrics) for iterate in get_iterates(steps)]
        return FitResult(
            distance=replace(initial.distance, steps=steps),
            out_of_fold=candidates[best],
            folds=list(zip(folds, metrics)),
        )

    def _fit_weights(self, result: FitResult, params: LearningParams) -> FitResult:
        """Learn weights without each fold, select their strength, and refit them on all images."""
        if params.validate and not result.folds:
            return result
        distance, out_of_fold, strength = result.distance, None, 1.0
        unweighted, weighted = [], []
        for fold, metrics in result.folds:
            fold_distance = replace(distance, metrics=metrics)
            weights, matches, costs = self._learn_weights(fold_distance, params, fold)
            unweighted.append(average_costs(matches, costs) + distance.class_bias)
            weighted.append(average_costs(matches, costs, weights) + distance.class_bias)
            del costs  # so that two folds' costs are never in memory at once
        if result.folds:
            folds = [fold for fold, _ in result.folds]
            baseline = assemble_out_of_fold(unweighted, folds)
            change = assemble_out_of_fold(weighted, folds) - baseline
            candidates = [baseline + each * change for each in WEIGHT_STRENGTHS]
            best = select_candidate(candidates, self.bank.labels)
            strength, out_of_fold = WEIGHT_STRENGTHS[best], candidates[best]
        distance = self._apply_weights(replace(distance, strength=strength), params)
        return FitResult(distance, out_of_fold, result.folds)

    def _apply_weights(self, distance: LearnedDistance, params: LearningParams) -> LearnedDistance:
        """Return `distance` with weights of its `strength`, learned from all images."""
        if not distance.strength:
            return distance
        weights, _, _ = self._learn_weights(distance, params)
        return replace(distance, weights=1 + distance.strength * (weights - 1))

    def _learn_weights(
        self, distance: LearnedDistance, params: LearningParams, fold: NDArray | None = None
    ) -> tuple[NDArray, Matches, NDArray]:
        """Return the weights that are learned without `fold`, with the matches and their costs.

        Where metrics were learned, each anchor has a shortlist of its nearest classes. The images
        of `fold` keep all classes.
        """
        matches, class_count = self.matches, len(self.bank.classes)
        if distance.steps and (size := params.get_shortlist_size(class_count)) < class_count:
            estimates = estimate_distances(matches, self.euclidean, distance.metrics)
            keys = np.where(self.bank.positive_mask, -np.inf, estimates + distance.class_bias)
            shortlist = keys.argsort(axis=1).argsort(axis=1) < size
            if fold is not None:
                shortlist[fold] = True
            matches = replace(matches, shortlist=shortlist)
        costs = distance.compute_costs(matches)
        triplets = Triplets(self.bank, params.weight_margin, fold, distance.class_bias)
        return learn_weights(matches, costs, triplets), matches, costs

    def _make_grams(self, params: LearningParams, tolerance: float) -> GramCache:
        return GramCache(
            self.matches,
            self.euclidean,
            scale=self.bank.compute_mean_positive(self.euclidean),
            diagonal=params.metric == "diagonal",
            tolerance=1e9 if params.solver == "paper" else tolerance,  # it checks every triplet
            shortlist_size=params.get_shortlist_size(len(self.bank.classes)),
        )

    def _run_solver(
        self, grams: GramCache, params: LearningParams, steps: int, fold: NDArray | None = None
    ) -> Iterator[SolverState]:
        class_bias = self._fit_class_bias(params) / grams.scale
        triplets = Triplets(self.bank, params.margin, fold, class_bias)
        states = run_projected_gradient(
            Objective(grams, triplets, params.tradeoff),
            init=grams.identity if self.init is None else self.init,
            max_steps=steps,
            damped=params.solver == "damped",
            shared=params.metric == "shared",
        )
        label = "Learning metrics" if fold is None else "Validating"
        yield from track_progress(states, label, steps + 1)

    def _solve(
        self, grams: GramCache, params: LearningParams, steps: int
    ) -> tuple[NDArray, dict[str, list]]:
        """Run the solver on all images, and return the metrics and the history."""
        history: dict[str, list] = {"number": [], "objective": [], "violated": [], "active": []}
        for state in self._run_solver(grams, params, steps):
            history["number"].append(state.step)
            history["objective"].append(state.best.value)
            history["violated"].append(state.violated_count)
            history["active"].append(state.active_count)
        return self._impute_singletons(state.best.metrics), history

    def _impute_singletons(self, metrics: NDArray) -> NDArray:
        """Give each class of one group, which is in no triplet, the others' mean metric."""
        is_singleton, metrics = self.bank.class_sizes == 1, metrics.copy()
        if not is_singleton.all():
            metrics[is_singleton] = metrics[~is_singleton].mean(axis=0)
        return metrics
