"""95% confidence intervals for accuracies and detection rates, all in percent."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

NORMAL_QUANTILE = 1.96


def count_effective_images(labels: NDArray, group_ids: NDArray) -> NDArray:
    """Return each class's effective sample size, if a group's predictions are fully correlated.

    >>> count_effective_images(np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 1, 1, 2, 3])).tolist()
    [2.0, 2.0]
    """
    (classes, _), sizes = np.unique([labels, group_ids], axis=1, return_counts=True)
    return np.bincount(classes, sizes) ** 2 / np.bincount(classes, sizes**2)


def compute_interval(accuracies: NDArray, counts: NDArray) -> list[float]:
    """Return the interval for the mean of the classes' `accuracies`, on `counts` images each.

    The variances use add-one smoothing, or a perfect score on a few images would seem certain.
    """
    smoothed = (accuracies * counts + 100) / (counts + 2)
    bounds = _compute_bounds(accuracies, smoothed * (100 - smoothed), counts)
    return bounds.clip(0, 100).tolist()


def compute_paired_interval(gains: NDArray, disagreements: NDArray, counts: NDArray) -> list[float]:
    """Return the interval for the mean of the classes' `gains` of one method over another.

    `disagreements` is each class's percentage of images that exactly one of the two got right.
    """
    second_moments = 100 * (disagreements * counts + 100) / (counts + 2)
    variances = second_moments - (gains * counts / (counts + 2)) ** 2
    return _compute_bounds(gains, variances, counts).clip(-100, 100).tolist()


def compute_mean_interval(values: ArrayLike) -> list[float] | None:
    """Return Student's 95% confidence interval for the mean of `values`, or None for one value.

    >>> compute_mean_interval([60, 70, 80, 70])
    [57.01, 82.99]
    """
    values = np.asarray(values, float)
    if len(values) < 2:
        return None
    half_width = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return np.round([values.mean() - half_width, values.mean() + half_width], 2).tolist()


def compute_detection_intervals(metrics: dict, is_defective: NDArray, group_ids: NDArray) -> dict:
    """Return a 95% score interval in percent for each of `metrics` that is not None.

    The rates get Wilson's interval. The AUROC gets the same on Hanley and McNeil's variance, as
    modified by Newcombe (2006). A group of near-duplicates counts as one image.
    """
    normal_count = max(1, len(set(group_ids[~is_defective])))
    defect_count = max(1, len(set(group_ids[is_defective])))
    theta = np.linspace(0, 1, 10001)
    dependence = (1 - theta) / (2 - theta) + theta / (1 + theta)
    inflation = 1 + ((normal_count + defect_count) / 2 - 1) * dependence
    counts: dict = {"false_alarms": normal_count, "caught": defect_count}
    counts["auroc"] = normal_count * defect_count / inflation
    intervals = dict.fromkeys(counts)
    for key, count in counts.items():
        if metrics[key] is not None:
            squared_errors = (theta - metrics[key] / 100) ** 2
            is_inside = squared_errors <= NORMAL_QUANTILE**2 * theta * (1 - theta) / count
            intervals[key] = (100 * theta[is_inside][[0, -1]]).round(2).tolist()
    return intervals


def _compute_bounds(values: NDArray, variances: NDArray, counts: NDArray) -> NDArray:
    standard_error = np.sqrt(np.sum(variances / np.maximum(counts - 1, 1))) / len(values)
    return np.round(values.mean() + NORMAL_QUANTILE * standard_error * np.array([-1, 1]), 2)
