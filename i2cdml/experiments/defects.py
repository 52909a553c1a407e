"""Evaluation of anomaly detectors, and their study. `data/README.md` describes its records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache as memoize
from itertools import groupby, product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from sklearn.base import clone, is_outlier_detector
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline

from i2cdml.baselines.anomaly_dino import AnomalyDINO, AnomalyDINOTokens
from i2cdml.datasets.anomaly import AnomalyDataset, load_anomaly_dataset
from i2cdml.datasets.published import get_data_directory
from i2cdml.experiments.cache import describe_dataset
from i2cdml.experiments.records import Record, RecordSpec, complete_records
from i2cdml.methods import make_method

STUDY, BASELINE = "defects", "anomaly-dino"
DEVELOPMENT_SETS, UNTOUCHED_SETS = (
    ("screw", "solar_cell", "tiles"),
    ("bottle", "tire", "transistor"),
)
DRAW_COUNT, POOL_SIZE, NORMAL_TEST_COUNT, DEFECTIVE_TEST_COUNT = 3, 24, 40, 50
MAP_SHAPE = 128, 128  # the points at which an anomaly map is compared with its mask
ABLATIONS: dict[str, dict[str, Any]] = {
    "no metric": {"metric": False},
    "no weights": {"weights": False},
    "no spatial restriction": {"grid": 1},
    "none of the three": {"metric": False, "weights": False, "grid": 1},
    "no rotations": {"rotations": 1},
    "last layer": {"layers": (12,)},
}
#: (method, variant, number of training images)
CONFIGS = [
    *product([BASELINE, "one-class-sift", "one-class-deep"], [""], [1, 4, 8, 16]),
    *product(["one-class-deep"], ABLATIONS, [8]),
]


def evaluate_detector(
    model: Pipeline, dataset: AnomalyDataset, train_size: int = 8, seeds: Iterable[int] = range(3)
) -> pd.DataFrame:
    """Return the metrics of `model`, in percent, on `dataset.split(train_size)` for each seed."""
    splits = {seed: dataset.split(train_size, seed=seed) for seed in seeds}
    paths = [path for split in splits.values() for side in split for path in side.images]
    bags = _describe_images(model[0], dataset.take(np.isin(dataset.images, paths)), cache=False)
    rows = [{"seed": seed} | _score_split(model, bags, *split) for seed, split in splits.items()]
    return pd.DataFrame(rows)


def load_study_dataset(name: str) -> AnomalyDataset:
    """Load the tiles, another of the study's sets from `$I2CDML_DATA/anomaly`, or a directory."""
    is_named = name in DEVELOPMENT_SETS + UNTOUCHED_SETS and name != "tiles"
    return load_anomaly_dataset(get_data_directory() / "anomaly" / name if is_named else name)


def draw_split(dataset: AnomalyDataset, train_size: int, seed: int) -> tuple[Any, Any]:
    """Return the study's training images for `seed`, and its fixed test images.

    The draws start at equal steps through one shuffled pool, so those of 8 images are disjoint.
    A dataset with no split of its own gives one image of each part, to alternate sides.
    """
    pool = np.flatnonzero(dataset.is_normal & dataset.is_train)
    normal = np.flatnonzero(dataset.is_normal & ~dataset.is_train)
    if not len(pool):
        rng, part_ids = np.random.default_rng(0), dataset.part_ids[normal]
        parts = rng.permutation(np.unique(part_ids))
        images = np.array([rng.choice(normal[part_ids == part]) for part in parts])
        pool, normal = images[::2], images[1::2]
    pool, normal, defective = (
        np.random.default_rng(0).permutation(images[np.argsort(dataset.images[images])])
        for images in (pool, normal, np.flatnonzero(~dataset.is_normal & ~dataset.is_train))
    )
    if len(pool) < POOL_SIZE:
        raise ValueError(f"{dataset.name} needs {POOL_SIZE} training images, got {len(pool)}.")
    train = np.roll(pool[:POOL_SIZE], -seed * POOL_SIZE // DRAW_COUNT)[:train_size]
    test = np.r_[normal[:NORMAL_TEST_COUNT], defective[:DEFECTIVE_TEST_COUNT]]
    return dataset.take(np.sort(train)), dataset.take(np.sort(test))


def reproduce_study(
    dataset_names: Sequence[str],
    output_directory: Path,
    split_count: Any = None,
    cache: bool = True,
) -> pd.DataFrame:
    """Compute the missing records of `CONFIGS` in `defects.csv`, and return their means."""
    jobs = {}
    for name in dataset_names or DEVELOPMENT_SETS + UNTOUCHED_SETS:
        dataset = load_study_dataset(name)
        for (method, variant, size), seed in product(CONFIGS, range(DRAW_COUNT)[:split_count]):
            train, test = draw_split(dataset, size, seed)
            key = {"dataset": dataset.name, "method": method, "variant": variant, "shots": size}
            fingerprint = f"{train.fingerprint}-{test.fingerprint}"
            spec = RecordSpec(key | {"seed": seed}, fingerprint, make_detector(method, variant))
            jobs[spec] = dataset, train, test

    def compute_records(specs: list[RecordSpec]) -> Iterator[tuple[RecordSpec, Record]]:
        for (dataset, _), group in groupby(specs, lambda s: (jobs[s][0], repr(s.pipeline[0]))):
            members = list(group)
            paths = [path for spec in members for side in jobs[spec][1:] for path in side.images]
            used = dataset.take(np.isin(dataset.images, paths))
            bags = _describe_images(members[0].pipeline[0], used, cache)
            for spec in members:
                yield spec, _score_split(spec.pipeline, bags, *jobs[spec][1:])

    paths = dict.fromkeys(jobs, output_directory / f"{STUDY}.csv")
    groups = complete_records(paths, compute_records).groupby(["method", "variant", "shots"])
    return groups[["auroc", "false_alarms", "caught"]].agg(lambda x: x.astype(float).mean())


def make_detector(method: str, variant: str = "") -> Pipeline:
    """Return the pipeline of one of the `CONFIGS`."""
    if method == BASELINE:
        return make_pipeline(AnomalyDINOTokens(layers=(12,)), AnomalyDINO())
    return make_method(method, **ABLATIONS.get(variant, {}))


def _describe_images(describer: Any, dataset: AnomalyDataset, cache: bool) -> dict[str, Any]:
    """Return the bag of each path. A rotated copy is described once, when it is first needed."""
    bags: list[Any] = describe_dataset(dataset, describer, cache)
    bags = [replace(bag, describe_rotated=memoize(bag.describe_rotated)) for bag in bags]
    return dict(zip(dataset.images, bags))


def _score_split(model: Pipeline, bags: dict, train: Any, test: AnomalyDataset) -> Record:
    from i2cdml.defect_maps import compute_anomaly_map

    is_defective = ~test.is_normal
    if len(set(is_defective)) < 2:
        raise ValueError(f"{test.name} needs both normal and defective test images.")
    detector = clone(model[-1]).fit([bags[path] for path in train.images])
    findings = detector.findings([bags[path] for path in test.images])
    scores = np.array([finding.strangeness for finding in findings])
    metrics = dict.fromkeys(["pixel_auroc", "false_alarms", "caught"]) | {
        "auroc": roc_auc_score(is_defective, scores),
        "mean_cost_auroc": roc_auc_score(is_defective, [each.costs.mean() for each in findings]),
    }
    if is_outlier_detector(detector):
        metrics["false_alarms"] = np.mean(scores[~is_defective] > 1)
        metrics["caught"] = np.mean(scores[is_defective] > 1)
    if all(test.mask_paths[is_defective]):
        masks, maps = np.zeros((2, len(test), *MAP_SHAPE), np.float32)
        for index, (path, finding) in enumerate(zip(test.images, findings)):
            maps[index] = compute_anomaly_map(finding.patch_scores, bags[path], model[0], MAP_SHAPE)
            if is_defective[index]:
                mask = np.asarray(test.load_mask(index), np.float32)
                masks[index] = cv2.resize(mask, MAP_SHAPE, interpolation=cv2.INTER_NEAREST_EXACT)
        metrics["pixel_auroc"] = roc_auc_score(masks.ravel(), maps.ravel())
    counts = {"good_images": int(sum(~is_defective)), "flawed_images": int(sum(is_defective))}
    percentages = {key: value and round(100 * float(value), 2) for key, value in metrics.items()}
    fitted = {"aligned": getattr(detector, "is_aligned_", None)}
    return {"train_images": len(train)} | counts | percentages | fitted
