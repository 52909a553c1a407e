"""Anomaly detection from normal images alone: the image-to-class distance with one class.

The memory bank of patches follows PatchCore (Roth et al., 2022) and AnomalyDINO (Damm et al.,
2025). The metric, the weights and the spatial restriction adapt those of Wang et al. (2010).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import pdist
from scipy.special import stdtrit
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted

from i2cdml._utils import validation
from i2cdml._utils.parallel import make_batch_slices, map_parallel
from i2cdml.beyond.duplicates import MAX_BURST_SIZE, find_duplicate_groups, get_exclusion_groups
from i2cdml.beyond.encoding import compute_whitening_axes
from i2cdml.beyond.patches import Projection
from i2cdml.classifiers import calibration
from i2cdml.classifiers.calibration import ScoreNormalizer
from i2cdml.features.bag import Bag
from i2cdml.features.feature_set import BagLike, FeatureSet, check_bags, iterate_batches
from i2cdml.features.image_record import ImageRecord, make_thumbnail
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.distance import compute_residuals
from i2cdml.learning.validation import FOLD_COUNT
from i2cdml.search.flat import nearest
from i2cdml.search.matching import ClassNeighborSearch, Matches

TOP_K_PATCHES = 3  # an image's score is the mean of this many largest costs
METRIC_RIDGE = 1.0  # added to the residuals' variances, as a multiple of their mean
MAX_METRIC_ROWS = 20_000
WEIGHT_POWER = -0.25
MAX_AUGMENTED_ROWS = 200_000  # a larger training set gets fewer rotated copies
MIN_ALIGNED_CORRELATION = 0.7  # the median over pairs of 32x32 thumbnails
CLEAR_RATIO = 1.5  # a clear anomaly has at least this multiple of the median score
OUTLIER_RATE, MIN_OUTLIER_PART_COUNT = 0.001, 5  # an outlier exceeds the threshold for that rate
MAX_LOG_MARGIN = 3.0  # with two or three parts, the prediction bound is nearly infinite
RECOMMENDED_PART_COUNT = 8
QN_EFFICIENCY = 0.6  # relative to the standard deviation, in small samples
GLOBAL_SCORE_SCALE = 10  # format 3 centers each image, and rejects a mean patch this far off


@dataclass(frozen=True, eq=False)
class Finding:
    """The result of `OneClass` for one image.

    Attributes
    ----------
    strangeness : float
        The anomaly score: about 0 for a typical normal image, and 1 at the threshold.
    costs, neighbours : arrays of shape (m,)
        Each patch's squared distance to its nearest normal patch, and that one's row in the bank.
    patch_scores : array of shape (m,)
        The `costs` on the scale of `strangeness`.
    nearest_images : up to 4 indices
        The training images with the most `neighbours`.
    """

    strangeness: float
    costs: NDArray
    neighbours: NDArray
    patch_scores: NDArray
    nearest_images: Sequence[int] = ()

    @property
    def familiar(self) -> bool:
        return self.strangeness <= 1


@dataclass(frozen=True, eq=False)
class PatchDistance:
    """The cost `weights[i] * |(f - x_i) @ factor|^2` of a patch f whose neighbor is x_i.

    The metric is `factor @ factor.T`. None means the identity, or unit weights.
    """

    search: ClassNeighborSearch
    normalizer: Any = None
    factor: NDArray | None = None
    weights: NDArray | None = None

    def fit(self, matches: Matches, rows: NDArray) -> Self:
        """Learn the metric from some `rows` of the leave-one-out `matches`.

        It is the optimum of equation 6 with `-log det M` in place of the negative classes.
        """
        residuals = compute_residuals(matches, rows[:: len(rows) // MAX_METRIC_ROWS + 1], label=0)
        return replace(self, factor=compute_whitening_axes(residuals, 1, METRIC_RIDGE))

    def compute_costs(self, matches: Matches, rows: NDArray | None = None) -> NDArray:
        """Return the cost of each query of `matches`, or of some `rows`."""
        rows = np.arange(matches.indices.shape[1]) if rows is None else rows

        def compute_batch(batch: slice) -> NDArray:
            residuals = compute_residuals(matches, rows[batch], label=0)
            residuals = residuals if self.factor is None else residuals @ self.factor
            return np.einsum("jk,jk->j", residuals, residuals)

        costs = np.concatenate(map_parallel(compute_batch, make_batch_slices(len(rows), 4096, 256)))
        return costs if self.weights is None else costs * self.weights[matches.indices[0, rows]]

    def examine_images(self, queries: FeatureSet) -> Iterator[Finding]:
        """Yield the finding of each image of `queries` under this distance alone."""
        matches = self.search.match(queries)
        costs = self.compute_costs(matches)
        for rows in map(queries.get_rows, range(len(queries))):
            scores = self.normalizer.normalize(costs[rows])
            yield Finding(compute_top_k_mean(scores), costs[rows], matches.indices[0, rows], scores)

    def check_state(self) -> None:
        """Raise `ValueError` if loaded arrays are inconsistent."""
        row_count, width = self.search.features.descriptors.shape
        validation.check_shape("factor", self.factor, (width, width))
        validation.check_shape("weights", self.weights, (row_count,))


class OneClass(OutlierMixin, BaseEstimator):
    """An anomaly detector, which scores an image by its three patches farthest from normal ones.

    The threshold comes from each training image's score against the other parts. A blank image
    is rejected too.

    Parameters
    ----------
    false_alarms : float between 0 and 1
        The target false-positive rate.
    whitening : float from 0 to 1
        The power to which the descriptors are whitened before the search.
    exact : bool
        Never search approximately.
    metric, weights : bool
        Whether to learn a Mahalanobis metric, and a weight for each training patch.
    grid : int
        If the training images are aligned, a second score matches each patch only within its
        cell of a `grid` x `grid` partition, and rejects clear cases. 1 disables it.
    rotations : int
        If they are not aligned, each is stored at up to this many angles. 1 disables it.
    reject_outliers : bool
        Whether to keep new training images that are far from all others out of the bank.

    Attributes
    ----------
    left_out_, left_out_strangeness_ : arrays of shape (N,)
        The leave-one-out score of each training image, raw and normalized.
    outliers_ : list of (name, strangeness)
        The images that the last fit kept out of `bank_`.
    part_count_, supported_false_alarms_ : int, float
        The number of groups of near-duplicates, and the false-positive rate that they support.

    Examples
    --------
    >>> normal, new = np.random.default_rng(0).normal(size=(2, 8, 200, 4))
    >>> new[1, :3] += 9  # three patches of 200
    >>> OneClass().fit(normal).predict(new[:2]).tolist()
    [1, -1]
    """

    bank_: MemoryBank
    distances_: list[PatchDistance]
    copy_counts_: dict[str, int]  # by content hash: the angles at which an image is stored
    part_count_: int
    normalizer_: ScoreNormalizer  # the identity, until `calibrate` moves the threshold
    offset_ = -1.0  # the threshold of `score_samples`
    _constraints = {
        "false_alarms": validation.require_real(0, 1, "()"),
        "whitening": validation.require_real(0, 1),
        "grid": validation.require_integer(1, 256),
        "rotations": validation.require_integer(1, 360),
    } | dict.fromkeys(["exact", "metric", "weights", "reject_outliers"], validation.BOOLEAN)

    def __init__(
        self,
        false_alarms: float = calibration.FALSE_POSITIVE_RATE,
        whitening: float = 0.5,
        exact: bool = False,
        metric: bool = True,
        weights: bool = True,
        grid: int = 16,
        rotations: int = 8,
        reject_outliers: bool = True,
    ) -> None:
        self.false_alarms = false_alarms
        self.whitening = whitening
        self.exact = exact
        self.metric = metric
        self.weights = weights
        self.grid = grid
        self.rotations = rotations
        self.reject_outliers = reject_outliers

    def fit(self, X: Iterable[BagLike], y: Any = None) -> Self:
        """Learn from one `Bag` or (m, d) array per normal image, skipping repeated and blank ones.

        `y` is optional. If it holds 1 for normal and -1 for defective images, only 1s are used.
        """
        self._add_images(MemoryBank(Projection(self.whitening)), {}, X, y)
        self.global_normalizer_ = ScoreNormalizer(0.0, np.inf, 0.0)  # finite in format 3's models
        return self

    def partial_fit(self, X: Iterable[BagLike], y: Any = None) -> Self:
        """Add the normal images that the model lacks, and estimate the threshold again."""
        if not hasattr(self, "bank_"):
            return self.fit(X, y)
        if self.whitening != self.fitted_params_["whitening"]:
            raise ValueError(f"`whitening` changed to {self.whitening} since `fit`. Call `fit`.")
        return self._add_images(self.bank_, self.copy_counts_, X, y)

    def calibrate(self, X: Iterable[BagLike], is_defective: ArrayLike) -> Self:
        """Set the threshold that has the largest recall within `false_alarms` on labeled images.

        `operating_points_` then lists recall against false-positive rate, in percent.
        """
        check_is_fitted(self, "bank_")
        labels = np.asarray(is_defective)
        if set(labels.tolist()) != {False, True}:
            raise ValueError(f"Expected normal and defective images, got {np.unique(labels)}.")
        unscaled = replace(self.normalizer_, median=0.0, threshold=1.0)
        scores = np.array([each.strangeness for each in self._iterate_findings(X, unscaled)])
        validation.check_shape("is_defective", labels, scores.shape)
        normal, defective = scores[labels == 0], scores[labels == 1]
        rates: dict = {}  # by recall: a threshold midway across a gap, and its false-positive rate
        for bound in np.sort(normal)[::-1]:
            caught = defective[defective > bound]
            midpoint = (bound + caught.min()) / 2 if caught.size else bound
            rates.setdefault(caught.size / defective.size, (midpoint, np.mean(normal > bound)))
        best = min(each for each, rate in rates.values() if rate <= self.false_alarms)
        self.normalizer_ = replace(unscaled, median=min(0.0, best - 1), threshold=best)
        self.operating_points_: list[dict] | None = [
            {"threshold": float(self.normalizer_.normalize(each)), "chosen": bool(each == best)}
            | {"false_alarms": round(100 * float(rate), 2), "caught": round(100 * recall, 2)}
            for recall, (each, rate) in rates.items()
        ]
        self.supported_false_alarms_ = max(self.false_alarms, 1 / (len(normal) + 1))
        return self

    def findings(self, X: Iterable[BagLike]) -> list[Finding]:
        """Return each image's anomaly score, with the cost of each of its patches."""
        check_is_fitted(self, "bank_")
        return list(self._iterate_findings(X, self.normalizer_))

    def score_samples(self, X: Iterable[BagLike]) -> NDArray:
        """Return minus each image's anomaly score."""
        return -np.array([finding.strangeness for finding in self.findings(X)])

    def decision_function(self, X: Iterable[BagLike]) -> NDArray:
        """Return 1 minus each image's anomaly score, which is negative for an anomaly."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Iterable[BagLike]) -> NDArray:
        """Return 1 for each normal image, and -1 for each anomaly."""
        return np.where(self.decision_function(X) >= 0, 1, -1)

    def _add_images(self, stored: MemoryBank, copy_counts: dict, X: Any, y: Any) -> Self:
        validation.validate_params(self)
        bags, new_counts = self._augment_bags(stored, _select_normal(list(X), y))
        copy_counts = copy_counts | new_counts
        bank, changes = stored.add(bags)
        records, is_new = bank.image_records, np.arange(len(bank)) >= len(stored)
        blank_contrast = calibration.compute_blank_contrast(records)
        is_blank = is_new & [calibration.is_blank(record, blank_contrast) for record in records]
        if is_blank.all():
            raise ValueError("`X` must contain at least 1 image that is not blank.")
        bank = bank.take(np.flatnonzero(~is_blank))
        fitted, is_outlier = self._fit_bank(bank, copy_counts)
        is_outlier &= is_new[~is_blank] & self.reject_outliers
        scores = fitted["left_out_strangeness_"].tolist()
        outliers = list(compress(zip(bank.names, scores), is_outlier))
        if outliers:
            fitted, _ = self._fit_bank(bank.take(np.flatnonzero(~is_outlier)), copy_counts)

        self.__dict__.update(fitted, outliers_=outliers)  # last, so that a failure changes nothing
        skipped = changes.skipped + len(is_new) - len(self.bank_)
        self.changes_ = replace(changes, added=len(self.bank_) - len(stored), skipped=skipped)
        self.normalizer_ = ScoreNormalizer(0.0, 1.0, blank_contrast)
        self.fitted_params_, self.operating_points_ = self.get_params(), None
        self.supported_false_alarms_ = max(self.false_alarms, 1 / (self.part_count_ + 1))
        return self

    def _augment_bags(self, stored: MemoryBank, images: list) -> tuple[list[Bag], dict[str, int]]:
        """Append rotated copies to the bags, and return each one's copy count by content hash."""
        bags = list(check_bags(images))
        records = stored.image_records + [ImageRecord(thumbnail=make_thumbnail(b)) for b in bags]
        row_count = sum(map(len, bags)) + sum(len(view.descriptors) for view in stored.views)
        count = min(self.rotations, MAX_AUGMENTED_ROWS // max(row_count, 1))
        if count <= 1 or are_aligned(records):
            return bags, {}
        stored_hashes, copy_counts = {record.content_hash for record in records}, {}
        for index, (image, bag) in enumerate(zip(images, bags)):
            if getattr(image, "describe_rotated", None) and bag.content_hash not in stored_hashes:
                angles = [360 * step / count for step in range(1, count)]
                rows = FeatureSet.stack([bag, *map_parallel(image.describe_rotated, angles)])
                bags[index] = replace(bag, descriptors=rows.descriptors, positions=rows.positions)
                copy_counts[str(bag.content_hash)] = count
        return bags, copy_counts

    def _fit_bank(self, bank: MemoryBank, copy_counts: dict) -> tuple[dict[str, Any], NDArray]:
        """Return the fitted attributes for `bank`, and which of its images are outliers."""
        duplicate_ids = find_duplicate_groups(bank.image_records)
        parts = get_exclusion_groups(duplicate_ids, bank.labels)
        bank = replace(bank, duplicate_ids=duplicate_ids, group_ids=parts)
        hashes = [record.content_hash for record in bank.image_records]
        counts = np.array([copy_counts.get(content_hash, 1) for content_hash in hashes])
        if counts.sum() < 2:
            raise ValueError("`X` must contain at least 2 distinct images, or 1 with `rotations`.")
        # The same rows, with each copy as an image. The copies of a sole part match each other.
        features, part_count = bank.views[0], len(set(parts))
        sizes = np.repeat(features.sizes // counts, counts)
        groups = np.repeat(parts, counts) if part_count > 1 else np.arange(len(sizes))
        copies = replace(features, starts=np.cumsum([0, *sizes]))
        copy_bank = MemoryBank.from_features(copies, np.zeros_like(groups), groups)
        originals = counts.cumsum() - counts

        is_aligned = features.positions is not None and are_aligned(bank.image_records)
        distances, left_out, is_outlier = [], [], np.zeros(len(bank), bool)
        for grid in sorted({1, self.grid if is_aligned else 1}):
            search = ClassNeighborSearch(copy_bank, grid, self.exact)
            distance, scores = self._fit_distance(search)
            part_scores = scores[np.unique(groups, return_index=True)[1]]  # each part counts once
            median = float(np.median(part_scores))
            rate = self.false_alarms
            if len(part_scores) < RECOMMENDED_PART_COUNT:  # a bound for less would pass anything
                rate = max(rate, 1 / (len(part_scores) + 1))
            threshold = estimate_threshold(part_scores, rate)
            if grid > 1:  # misalignment raises this score too, so it rejects only clear cases
                threshold = estimate_threshold(part_scores, rate / 5, CLEAR_RATIO)
            limit = estimate_threshold(part_scores, OUTLIER_RATE, CLEAR_RATIO)
            normalizer, search = ScoreNormalizer(median, threshold, 0), replace(search, bank=bank)
            distances.append(replace(distance, search=search, normalizer=normalizer))
            left_out.append(scores[originals])
            is_outlier |= (scores[originals] > limit) & (part_count >= MIN_OUTLIER_PART_COUNT)

        normalized = [each.normalizer.normalize(raw) for each, raw in zip(distances, left_out)]
        sizes = np.bincount(duplicate_ids)  # a very large group is distinct parts that look alike
        fitted = {
            "bank_": bank,
            "distances_": distances,
            "left_out_": left_out[0],
            "left_out_strangeness_": np.max(normalized, axis=0),
            "part_count_": int(np.where(sizes > MAX_BURST_SIZE, sizes, 1).sum()),
            "is_aligned_": is_aligned,
            "copy_counts_": dict(zip(hashes, counts.tolist())),
        }
        return fitted, is_outlier

    def _fit_distance(self, search: ClassNeighborSearch) -> tuple[PatchDistance, NDArray]:
        """Return the distance learned on `search`, and each image's leave-one-out score."""
        matches, distance = search.match_training(), PatchDistance(search)
        rows = np.arange(len(matches.database))
        if self.metric:
            distance = distance.fit(matches, rows)
        if self.weights:
            costs = distance.compute_costs(matches)
            distance = replace(distance, weights=(1 + costs / (costs.mean() or 1)) ** WEIGHT_POWER)
        # A metric fits its own residuals too well, so each fold is scored by that of the others.
        costs = np.empty(len(rows))
        folds = search.bank.group_ids[matches.queries.image_ids] % FOLD_COUNT
        for fold in np.unique(folds):
            held_out = distance.fit(matches, rows[folds != fold]) if self.metric else distance
            costs[folds == fold] = held_out.compute_costs(matches, rows[folds == fold])
        image_costs = np.split(costs, matches.queries.starts[1:-1])
        return distance, np.array([compute_top_k_mean(each) for each in image_costs])

    def _iterate_findings(self, X: Any, normalizer: ScoreNormalizer) -> Iterator[Finding]:
        bank = self.bank_
        for bags in iterate_batches(X, class_count=1):
            (queries,) = bank.encoder.transform(bags)
            gaps = nearest(bank.encoder.extract_global(bags)[:, 0], bank.global_descriptors[:, 0])
            global_scores = self.global_normalizer_.normalize(np.sqrt(gaps[1])) / GLOBAL_SCORE_SCALE
            global_scores[global_scores <= 1] = -np.inf
            by_distance = [distance.examine_images(queries) for distance in self.distances_]
            for bag, global_score, *candidates in zip(bags, global_scores, *by_distance):
                finding = max(candidates, key=lambda candidate: candidate.strangeness)
                score = np.maximum([finding.strangeness], global_score)
                votes = np.bincount(bank.views[0].image_ids[finding.neighbours], None, len(bank))
                yield replace(
                    finding,
                    strangeness=normalizer.normalize(score, [bag]).item(),
                    patch_scores=normalizer.normalize(finding.patch_scores),
                    nearest_images=np.argsort(-votes)[: calibration.NEAREST_IMAGE_COUNT].tolist(),
                )


def compute_top_k_mean(costs: NDArray, k: int = TOP_K_PATCHES) -> float:
    """Return an image's score: the mean of the `k` largest `costs` of its patches."""
    return float(np.sort(costs)[-k:].mean(dtype=float))


def estimate_threshold(scores: NDArray, rate: float, min_ratio: float = 1.001) -> float:
    """Return what a new normal image exceeds at `rate`, but at least `min_ratio` times the median.

    If too few `scores` lie beyond that quantile, it is a log-normal prediction bound from the
    median and the robust scale Qn (Rousseeuw and Croux, 1993), which one outlier cannot move far.
    """
    count, logs = len(scores), np.log1p(scores)
    if count * rate >= 3:
        margin = np.quantile(logs, 1 - rate, method="weibull") - np.median(logs)
    else:
        half = count // 2 + 1
        quartile = np.sort(pdist(logs[:, None]))[half * (half - 1) // 2 - 1]
        scale = 2.2219 * quartile * count / (count + (1.4 if count % 2 else 3.8))
        scale *= np.sqrt(1 + np.pi / 2 / count)  # the median is uncertain too
        margin = stdtrit(QN_EFFICIENCY * (count - 1), 1 - rate) * scale
    return float(np.expm1(np.median(logs) + np.clip(margin, np.log(min_ratio), MAX_LOG_MARGIN)))


def are_aligned(records: Sequence[ImageRecord]) -> bool:
    """Return whether the thumbnails show the same things in the same positions."""
    images: list = [record.decode_gray() for record in records[:: len(records) // 50 + 1]]
    if len(images) < 2 or any(image is None for image in images):
        return False
    small = [cv2.resize(image, (32, 32), interpolation=cv2.INTER_AREA).ravel() for image in images]
    correlations = np.nan_to_num(1 - pdist(small, "correlation"))
    return bool(np.median(correlations) > MIN_ALIGNED_CORRELATION)


def _select_normal(images: list, y: Any) -> list:
    labels = set() if y is None else set(np.ravel(y).tolist())
    if labels <= {-1, 1} and labels:
        return [image for image, label in zip(images, np.ravel(y), strict=True) if label == 1]
    if len(labels) > 1:
        raise ValueError(
            "A one-class method learns from normal images: `y` must be constant, or 1 for normal "
            f"and -1 for defective, got {len(labels)} classes."
        )
    return images
