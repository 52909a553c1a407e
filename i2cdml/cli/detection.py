"""The commands' operations on an anomaly detector. `Classification` documents the interface."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import compress, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2cdml.beyond.one_class import RECOMMENDED_PART_COUNT
from i2cdml.classifiers.intervals import compute_detection_intervals
from i2cdml.cli import output, task
from i2cdml.cli.output import Result, format_count, format_interval, log_warning
from i2cdml.datasets.anomaly import AnomalyDataset, is_mvtec_layout, load_anomaly_dataset
from i2cdml.datasets.directories import find_images
from i2cdml.features.bag import Bag
from i2cdml.features.image_record import ImageRecord
from i2cdml.methods import get_steps_by_setting, make_method

METRIC_TITLES = {"false_alarms": "False-positive rate", "caught": "Recall", "auroc": "AUROC"}


class AnomalyDetection(task.Task):
    """A one-class model, which accepts or rejects an image."""

    description = "a one-class model"
    unsupported_options = ("folds", "test", "ways", "scheduler")
    score_keys = (*METRIC_TITLES, "intervals", "alarms")

    def load_training_set(self, directory: Path) -> tuple[Sequence, Any]:
        if not directory.is_dir():
            raise ValueError(f"{directory} is not a directory.")
        images = list(find_images(directory / "train" if is_mvtec_layout(directory) else directory))
        if not images:
            raise ValueError(f"{directory} has no images.")
        if len(parents := list(dict.fromkeys(image.parent for image in images))) > 1:
            raise ValueError(
                f"{directory} has images in several directories, such as {parents[0]} and "
                f"{parents[1]}, and all would be learned as normal. Give one directory of normal "
                "images, and add any others with `i2cdml update`."
            )
        if getattr(self.estimator, "operating_points_", None):
            log_warning("New images discard the calibrated threshold. `fit --calibrate` sets one.")
        return images, None

    def load_test_set(self, directory: Path) -> AnomalyDataset:
        dataset = load_anomaly_dataset(directory)
        return dataset.take(~dataset.is_train)

    def get_class_labels(self, dataset: AnomalyDataset) -> NDArray:
        return np.where(dataset.is_normal, self.estimator.bank_.classes[0], dataset.labels)

    def calibrate(self, dataset: AnomalyDataset) -> None:
        """Set the threshold on those images of `dataset` that do not duplicate training images."""
        bags = list(self.describer.transform(dataset.images))
        records = [ImageRecord.from_bag(bag) for bag in bags]
        is_counted = self.find_leakage(records, self.get_class_labels(dataset))[0]
        self.estimator.calibrate(list(compress(bags, is_counted)), ~dataset.is_normal[is_counted])

    def format_contents(self) -> str:
        images = format_count(len(self.estimator.bank_), "normal image")
        return f"{images} of {format_count(self.estimator.part_count_, 'distinct part')}"

    def format_quality(self) -> list[str]:
        bank, rate = self.estimator.bank_, 100 * self.estimator.supported_false_alarms_
        if task.has_split_duplicates(self.duplicate_ids, bank.labels, bank.group_ids):
            log_warning(
                "A large group of near-duplicates is taken for distinct parts under a fixed "
                "camera. If it shows one part, the threshold is too low."
            )
        lines = [f"Threshold 1.0, for a false-positive rate of about {rate:.2g}%."]
        if points := self.estimator.operating_points_:
            table = [["Threshold", "Recall, %", "False positives, %", ""]]
            for point in points:
                rates = point["caught"], point["false_alarms"]
                table.append([f"{point['threshold']:.2f}", *rates, "chosen" * point["chosen"]])
            lines += ["On the calibration images:", *output.format_table(table)]
        return lines

    def log_training_warnings(self) -> None:
        for name, strangeness in self.estimator.outliers_:
            log_warning(
                f"{name} is an outlier (anomaly score {strangeness:.2f}), and is not used. If it "
                "is normal, fit with --set reject_outliers=false."
            )
        count = self.estimator.part_count_
        if count < RECOMMENDED_PART_COUNT and not self.estimator.operating_points_:
            advice = f"Give at least {RECOMMENDED_PART_COUNT}, or use --calibrate."
            log_warning(f"The threshold rests on {format_count(count, 'distinct part')}. {advice}")

    def inspect(self) -> Result:
        scores = self.estimator.left_out_strangeness_.round(4).tolist()
        pairs = sorted(zip(self.estimator.bank_.names, scores), key=lambda pair: -pair[1])
        suspects = [{"name": name, "strangeness": s, "flagged": s > 1} for name, s in pairs]
        template = "{name}: anomaly score {strangeness:.2f}"
        lines = output.format_suspects("Training images above the threshold", template, suspects)
        return Result(data={"suspects": suspects}, lines=lines)

    def predict(self, bags: list[Bag], top: int) -> Iterator[task.Prediction]:
        for bag, finding in zip(bags, self.estimator.findings(bags)):
            row = {"path": bag.name} | task.make_score_fields(finding.strangeness)
            nearest = finding.nearest_images
            yield task.Prediction(row=row, bag=bag, nearest_images=nearest, finding=finding)

    def get_defect_map(self, prediction: task.Prediction) -> Any:
        from i2cdml.defect_maps import DefectMap

        bag, finding = prediction.bag, prediction.finding
        return DefectMap.from_finding(self.estimator, bag, self.describer, finding)

    def group_rows(self, rows: list[dict]) -> Iterator[tuple[str, str, list[dict]]]:
        rows = sorted(rows, key=lambda row: -row["strangeness"])
        yield "Rejected", "Anomaly score above 1.", [row for row in rows if not row["familiar"]]
        yield "Accepted", "Anomaly score at most 1.", [row for row in rows if row["familiar"]]

    def score(self, rows: list[dict], dataset: AnomalyDataset, group_ids: NDArray) -> Result:
        from sklearn.metrics import roc_auc_score

        is_defective, labels = ~dataset.is_normal, dataset.labels
        is_rejected = np.array([not row["familiar"] for row in rows])
        scores = [row["strangeness"] for row in rows]

        def get_rejection_rate(mask: NDArray) -> float | None:
            return round(100 * is_rejected[mask].mean(), 2) if mask.any() else None

        has_both_kinds = len(set(is_defective)) == 2
        errors = np.flatnonzero(is_rejected != is_defective)
        data: dict[str, Any] = {
            "auroc": round(100 * roc_auc_score(is_defective, scores), 2)
            if has_both_kinds
            else None,
            "false_alarms": get_rejection_rate(~is_defective),
            "caught": get_rejection_rate(is_defective),
            "alarms": {name: get_rejection_rate(labels == name) for name in np.unique(labels)},
            "mistakes": [rows[index] | {"truth": labels[index]} for index in errors],
        }
        data["intervals"] = compute_detection_intervals(data, is_defective, group_ids)
        lines = []
        for mistake in data["mistakes"]:
            kind = "false negative" if mistake["familiar"] else "false positive"
            lines.append(f"  {mistake['path']}: {kind} (score {mistake['strangeness']:.2f})")
        table = [("Rejected, %", "Class"), *zip(data["alarms"].values(), data["alarms"])]
        lines += ["", *output.format_table(table), "", *_format_metrics(data)]
        confusion = np.bincount(2 * is_defective + is_rejected, minlength=4).reshape(2, 2)
        return Result(data=data, lines=lines, confusion=(confusion, ["normal", "defective"]))

    def evaluate(self, arguments: Namespace, methods: list, variants: dict, params: dict) -> Result:
        from i2cdml.experiments.defects import evaluate_detector

        dataset = load_anomaly_dataset(arguments.dataset)
        duplicates = task.check_duplicates(dataset, arguments.dataset)
        train_size = arguments.train or RECOMMENDED_PART_COUNT
        seeds = list(range(arguments.seed, arguments.seed + (arguments.splits or 1)))
        test = dataset.split(train_size, seed=arguments.seed)[1]
        draws = f"{format_count(len(seeds), 'draw')} of {format_count(train_size, 'normal image')}"
        results, lines = [], [output.format_duplicates(duplicates["near_copies"])]
        for method, (variant, changes) in product(methods, variants.items()):
            names = get_steps_by_setting(make_method(method))
            settings = {name: value for name, value in (params | changes).items() if name in names}
            records = evaluate_detector(make_method(method, **settings), dataset, train_size, seeds)
            means = records[[*METRIC_TITLES, "pixel_auroc"]].astype(float).mean().round(2)
            result = {"dataset": dataset.name, "method": method, "variant": variant, "seeds": seeds}
            result |= {key: None if np.isnan(mean) else mean for key, mean in means.items()}
            result["intervals"] = compute_detection_intervals(result, ~test.is_normal, test.groups)
            result |= {"per_split": records.auroc.tolist(), "train_images": train_size}
            results.append(result | duplicates)
            lines += ["", f"{method} {variant}".strip() + f" on {dataset.name}, {draws}"]
            lines += _format_metrics(result)
        return Result(data=results, lines=lines)


def _format_metrics(result: dict[str, Any]) -> Iterator[str]:
    for key, title in METRIC_TITLES.items():
        if interval := result["intervals"][key]:
            yield f"{title}: {result[key]:.1f} %, 95% interval: {format_interval(interval)}"
    if result.get("pixel_auroc"):
        yield f"Pixel AUROC: {result['pixel_auroc']:.1f} %"
