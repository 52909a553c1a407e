"""The part of the commands that classifiers and anomaly detectors share."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from i2cdml._utils.parallel import track_progress
from i2cdml._utils.text import format_names
from i2cdml.beyond.duplicates import find_duplicate_groups, get_exclusion_groups
from i2cdml.cli.output import log_warning
from i2cdml.datasets import Dataset
from i2cdml.features.bag import Bag
from i2cdml.features.image_record import ImageRecord
from i2cdml.features.memory_bank import identify_images

PREDICT_BATCH_SIZE = 32  # images between two writes of `predict`


class Prediction(NamedTuple):
    """One image's `row` as `--json` prints it, and what the report and the heatmaps need."""

    row: dict[str, Any]
    bag: Bag
    nearest_images: Sequence[int]
    finding: Any = None


class Task:
    """A model with the operations that the commands call.

    `Classification` and `AnomalyDetection` add the same methods, one set for each kind of model.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.steps = list(model) if isinstance(model, Pipeline) else [model]
        self.describer, self.estimator = self.steps[0], self.steps[-1]

    def predict(self, bags: list[Bag], top: int) -> Iterator[Prediction]:
        """Yield a prediction with up to `top` classes for each of `bags`."""
        raise NotImplementedError

    def predict_files(self, paths: Sequence, top: int, errors: list[str]) -> Iterator[Prediction]:
        """Yield predictions batch by batch, and append each unusable file's error to `errors`."""
        batches = list(batched(paths, PREDICT_BATCH_SIZE, strict=False))
        for batch in track_progress(batches, "Predicting"):
            results = self.describer.try_transform(batch)
            errors += [str(result) for result in results if not isinstance(result, Bag)]
            yield from self.predict([result for result in results if isinstance(result, Bag)], top)

    @cached_property
    def duplicate_ids(self) -> NDArray:
        """The ID of each training image's group of near-duplicates, across classes."""
        bank = self.estimator.bank_
        if bank.duplicate_ids is None:
            return find_duplicate_groups(bank.image_records)
        return bank.duplicate_ids

    def find_leakage(self, records: list[ImageRecord], labels: NDArray) -> tuple[Any, Any, dict]:
        """Compare test images with the training images, and warn about duplicates.

        Return the mask of the test images that count, their group IDs, and fields for `--json`.
        An image does not count if the model has it, or would hold it out with a training image.
        """
        bank = self.estimator.bank_
        all_records = [*bank.image_records, *records]
        duplicate_ids = find_duplicate_groups(all_records)
        # The model's classes are grouped as `fit` would. All other images count as one more set.
        is_known = np.isin(all_labels := np.concatenate([bank.y, labels]), bank.classes)
        group_ids = np.zeros(len(all_records), int)
        for mask in filter(np.any, [is_known, ~is_known]):
            subset_labels = np.where(is_known, all_labels, "")[mask]
            subset_ids = get_exclusion_groups(duplicate_ids[mask], subset_labels)
            group_ids[mask] = group_ids.max() + 1 + subset_ids
        train, test = slice(len(bank)), slice(len(bank), None)
        is_leaked = np.isin(group_ids[test], group_ids[train])
        is_leaked |= np.array(identify_images(all_records))[test] < len(bank)
        is_similar = np.isin(duplicate_ids[test], duplicate_ids[train]) & ~is_leaked
        names = np.array([record.name for record in records], object)
        if is_leaked.any():
            log_warning(
                f"The model was trained on {is_leaked.sum()} of these {len(names)} images, or on "
                f"near-duplicates of them. They are not counted: {format_names(names[is_leaked])}."
            )
        if is_similar.any():
            log_warning(
                "Counted, though near-duplicates of a training image with another label, or of a "
                f"whole class, as with a fixed camera: {format_names(names[is_similar])}."
            )
        fields = {
            "training_duplicates": names[is_leaked].tolist(),
            "similar_to_training": names[is_similar].tolist(),
            "near_copies": list_duplicates(duplicate_ids[test], names.tolist()),
        }
        return ~is_leaked, group_ids[test][~is_leaked], fields


def list_duplicates(duplicate_ids: NDArray, names: list, labels: Any = None) -> list[list[str]]:
    """Return the `names` in each group of duplicates, or only in those with several `labels`."""
    members = defaultdict(list)
    for index, duplicate_id in enumerate(duplicate_ids):
        members[duplicate_id].append(index)
    groups = [g for g in members.values() if len(set(g if labels is None else labels[g])) > 1]
    return [[names[index] for index in group] for group in groups]


def has_split_duplicates(duplicate_ids: NDArray, labels: NDArray, group_ids: NDArray) -> bool:
    """Return whether duplicates within a class lie in several of the groups that are held out."""
    return len(set(zip(duplicate_ids, labels, group_ids))) > len(set(zip(duplicate_ids, labels)))


def check_duplicates(dataset: Dataset, source: Path | str) -> dict[str, Any]:
    """Return the duplicates in `dataset` for `--json`, and warn if a split can separate them."""
    names = [
        os.path.relpath(image, source) if isinstance(source, Path) else f"{label}/{index}"
        for index, (image, label) in enumerate(zip(dataset.images, dataset.labels))
    ]
    is_split = has_split_duplicates(dataset.duplicate_ids, dataset.target, dataset.groups)
    if is_split:
        log_warning(
            "Near-duplicates can be on both sides of a split, since they make up most of a class "
            "or the protocol is a published one. The result holds only for images as similar."
        )
    return {
        "near_copies": list_duplicates(dataset.duplicate_ids, names),
        "in_two_classes": list_duplicates(dataset.duplicate_ids, names, dataset.target),
        "duplicates_across_split": is_split,
    }


def make_score_fields(strangeness: float) -> dict[str, Any]:
    """Return the last two fields of a predicted row."""
    return {"strangeness": round(float(strangeness), 4), "familiar": bool(strangeness <= 1)}
