"""Calibration on held-out training images: out-of-distribution scores, confidence and accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax, stdtrit

from i2cdml.classifiers.intervals import compute_interval, count_effective_images
from i2cdml.features.bag import Bag
from i2cdml.features.image_record import ImageRecord, make_thumbnail
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.learning.validation import fit_temperature, get_valid_mask

FALSE_POSITIVE_RATE = 0.05
BLANK_CONTRAST_RATIO = 0.1  # an image below this fraction of the median contrast is blank
MIN_BLANK_SCORE = 10.0
MAX_CALIBRATION_IMAGES = 1000
NEAREST_IMAGE_COUNT = 4
TEXTURE_SLOPE, TEXTURE_INTERCEPT = 2.5, -5.0  # so its z-score counts only from about 2 upwards
PRIOR_ERROR_COUNT = 0.25  # small, since held-out images face smaller classes than new ones do


@dataclass(frozen=True)
class ScoreNormalizer:
    """Maps an anomaly score linearly, so that `median` becomes 0 and `threshold` becomes 1.

    A blank frame is near to everything, so it is detected by having at most `blank_contrast`.
    """

    median: float
    threshold: float
    blank_contrast: float

    @classmethod
    def fit(
        cls,
        scores: NDArray,
        records: Sequence[ImageRecord],
        false_positive_rate: float = FALSE_POSITIVE_RATE,
    ) -> Self:
        """Set the threshold to a conformal quantile of the leave-one-out `scores`."""
        blank_contrast, count = compute_blank_contrast(records), len(scores)
        if count < 2:
            return cls(0.0, np.inf, blank_contrast)
        rank = int(np.ceil((count + 1) * (1 - false_positive_rate)))
        threshold = np.sort(scores)[min(rank, count) - 1]
        if rank > count:  # too few scores for that quantile, so use a normal prediction bound
            scale = scores.std(ddof=1) * np.sqrt(1 + 1 / count)
            bound = scores.mean() + stdtrit(count - 1, 1 - false_positive_rate) * scale
            threshold = max(threshold, bound)
        return cls(float(np.median(scores)), float(threshold), blank_contrast)

    def normalize(self, scores: NDArray, bags: Sequence[Bag] = ()) -> NDArray:
        """Return the normalized `scores`. If their `bags` are given, blank images score high."""
        normalized = (scores - self.median) / (self.threshold - self.median or 1e-12)
        for index, bag in enumerate(bags):
            if is_blank(ImageRecord(thumbnail=make_thumbnail(bag)), self.blank_contrast):
                normalized[index] = max(normalized[index], MIN_BLANK_SCORE)
        return normalized


@dataclass(frozen=True, eq=False)
class OODScorer:
    """Scores an image by the largest of a few linear functions of four signals.

    The signals are the unlearned distance to the nearest class, minus that class's margin over the
    mean of the others, and the logarithms of the distances to the nearest training image in
    appearance and in texture (see `_get_embeddings`). As z-scores among the training images, the
    functions are: the sum of the first three; appearance alone, if a network describes it; and
    texture alone where it is extreme, as for noise or stripes.

    `coefficients` has shape (functions, 4). `view_scales` equalize the views of each embedding.
    """

    coefficients: NDArray
    intercepts: NDArray
    view_scales: list[NDArray]
    normalizer: ScoreNormalizer

    @classmethod
    def fit(cls, leave_one_out: NDArray, bank: MemoryBank) -> Self:
        """Calibrate on the unlearned `leave_one_out` distances of the training images."""
        images = np.flatnonzero(get_valid_mask(leave_one_out) & bank.has_positive)
        if not len(images):  # one image per class: only the embeddings can be compared
            images, leave_one_out = np.arange(len(bank)), np.zeros_like(leave_one_out)
        images = images[:: len(images) // MAX_CALIBRATION_IMAGES + 1]
        is_same_group = bank.group_ids[images, None] == bank.group_ids
        view_scales, image_distances = [], []
        for embedding in _get_embeddings(bank):
            distances = _compute_view_distances(embedding[images], embedding)
            medians = np.median(distances.min(axis=2, where=~is_same_group, initial=np.inf), axis=1)
            view_scales.append(1 / np.where(medians > 0, medians, np.inf))
            combined = np.tensordot(view_scales[-1], distances, 1)
            image_distances.append(np.where(is_same_group, np.inf, combined))
        signals = _compute_signals(leave_one_out[images], image_distances)

        inverse_stds = _compute_inverse_stds(signals)
        combined = inverse_stds * [1, 1, 1, 0]
        functions = [combined * _compute_inverse_stds(signals @ combined)]
        functions.append(inverse_stds * [0, 0, 0, TEXTURE_SLOPE])
        if bank.global_descriptors.shape[1]:
            functions.append(inverse_stds * [0, 0, 1, 0])
        coefficients = np.array(functions)
        intercepts = -coefficients @ signals.mean(axis=0)
        intercepts[1] += TEXTURE_INTERCEPT
        scores = (signals @ coefficients.T + intercepts).max(axis=1)
        normalizer = ScoreNormalizer.fit(scores, bank.image_records)
        if not inverse_stds.any():
            normalizer = replace(normalizer, threshold=np.inf)
        return cls(coefficients, intercepts, view_scales, normalizer)

    def score(
        self, unlearned: NDArray, queries: MemoryBank, bags: Sequence[Bag], bank: MemoryBank
    ) -> tuple[NDArray, NDArray]:
        """Return the normalized scores of `queries`, and their nearest images in `bank`."""
        triples = zip(self.view_scales, _get_embeddings(queries), _get_embeddings(bank))
        appearance, texture = (
            np.tensordot(scales, _compute_view_distances(query, stored), 1)
            for scales, query, stored in triples
        )
        signals = _compute_signals(unlearned, [appearance, texture])
        scores = (signals @ self.coefficients.T + self.intercepts).max(axis=1)
        nearest_images = np.lexsort((texture, appearance))[:, :NEAREST_IMAGE_COUNT]
        return self.normalizer.normalize(scores, bags), nearest_images


def compute_blank_contrast(records: Sequence[ImageRecord]) -> float:
    """Return the contrast up to which an image is blank, from a sample of training `records`."""
    contrasts = [record.compute_contrast() for record in records[:: len(records) // 50 + 1]]
    return BLANK_CONTRAST_RATIO * float(np.median(list(filter(None, contrasts)) or [0]))


def is_blank(record: ImageRecord, blank_contrast: float) -> bool:
    """Return whether `record` has a thumbnail, and that has at most `blank_contrast`."""
    return bool(record.thumbnail) and record.compute_contrast() <= blank_contrast


def _get_embeddings(bank: MemoryBank) -> list[NDArray]:
    """Return the images' appearance and texture vectors, each of shape (N, views, any).

    Appearance is the first global descriptor at unit norm, or else the moments of the raw
    descriptors. Texture is the standard deviation of the encoded descriptors.
    """
    appearance, texture = bank.embeddings
    if bank.global_descriptors.shape[1]:
        appearance = bank.global_descriptors[:, :1].astype(float)
        appearance /= np.linalg.norm(appearance, axis=2, keepdims=True).clip(min=1e-300)
    return [appearance, texture]


def _compute_view_distances(queries: NDArray, stored: NDArray) -> NDArray:
    """Return each view's squared distances between two embeddings, shape (views, queries, N)."""
    center = stored.mean(axis=0, dtype=float)
    left = (queries[..., : stored.shape[2]] - center).swapaxes(0, 1)
    right = (stored - center).swapaxes(0, 1)
    distances = -2 * left @ right.mT
    distances += np.square(left).sum(axis=2)[:, :, None]
    distances += np.square(right).sum(axis=2)[:, None, :]
    return distances.clip(min=0, out=distances)


def _compute_signals(distances: NDArray, image_distances: list[NDArray]) -> NDArray:
    minima = distances.min(axis=1)
    other_means = (distances.sum(axis=1) - minima) / (distances.shape[1] - 1)
    logs = [np.log(each.min(axis=1) + 1e-2) for each in image_distances]
    return np.column_stack([minima, minima - other_means, *logs])


def _compute_inverse_stds(values: NDArray) -> NDArray:
    """Return 1 / the standard deviation of each column, or 0 for a constant column."""
    stds = values.std(axis=0)
    return 1 / np.where(stds > 1e-9 * np.abs(values.mean(axis=0)), stds, np.inf)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Temperature scaling, the out-of-distribution scorer, and an estimate of the accuracy.

    Attributes
    ----------
    temperature : float
    ood_scorer : OODScorer
    accuracy : float or None
        The mean per-class accuracy in percent on `image_count` held-out images.
    interval : [low, high] or None
        Its 95% confidence interval.
    unknown_reason : str
        Why `accuracy` is None, if it is.
    """

    temperature: float
    ood_scorer: OODScorer
    accuracy: float | None = None
    interval: list[float] | None = None
    image_count: int = 0
    unknown_reason: str = ""

    @classmethod
    def fit(cls, leave_one_out: NDArray, out_of_fold: NDArray, bank: MemoryBank) -> Self:
        """Calibrate on the unlearned and the learned distances of the training images, (N, C)."""
        ood_scorer = OODScorer.fit(leave_one_out, bank)
        valid = get_valid_mask(out_of_fold) & bank.has_positive
        if not valid.any():  # without evidence, choose a temperature that gives low confidence
            variance = float(bank.views[0].descriptors[:10_000].var(axis=0).sum())
            reason = "no class has two distinct images"
            return cls(variance or 1.0, ood_scorer, unknown_reason=reason)
        distances, labels = out_of_fold[valid], bank.labels[valid]
        tested_labels = np.unique(labels, return_inverse=True)[1]
        correct_counts = np.bincount(tested_labels, distances.argmin(axis=1) == labels)
        accuracies = 100 * correct_counts / np.bincount(tested_labels)
        effective_counts = count_effective_images(tested_labels, bank.group_ids[valid])
        return cls(
            temperature=fit_temperature(distances, labels, PRIOR_ERROR_COUNT)[0],
            ood_scorer=ood_scorer,
            accuracy=float(accuracies.mean()),
            interval=compute_interval(accuracies, effective_counts),
            image_count=len(labels),
        )

    def withhold_accuracy(self, reason: str) -> Self:
        """Return a copy without the accuracy estimate, which is invalid for this `reason`."""
        return replace(self, accuracy=None, interval=None, image_count=0, unknown_reason=reason)

    def compute_probabilities(self, distances: NDArray, ood_scores: NDArray) -> NDArray:
        """Return the softmax, mixed with a uniform distribution where `ood_scores` exceed 1."""
        weights = np.maximum(ood_scores, 1)[:, None] ** -3.0
        probabilities = softmax(-distances / self.temperature, axis=1)
        return weights * probabilities + (1 - weights) / distances.shape[1]
