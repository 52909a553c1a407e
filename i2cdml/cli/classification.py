"""The commands' operations on a classifier."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.text import format_names
from i2cdml.classifiers import intervals
from i2cdml.cli import output, task
from i2cdml.cli.output import Result, format_count, format_interval, log_warning
from i2cdml.datasets import Dataset, load_dataset
from i2cdml.datasets.directories import check_class_directories, list_subdirectories
from i2cdml.features.bag import Bag

DEFAULT_FOLD_COUNT, DEFAULT_EPISODE_COUNT = 5, 100
MIN_LABEL_ERROR_SCORE = 2.5  # robust z-score from which a positive doubt is flagged
MAD_TO_STD = 1.4826  # for a normal distribution
MAX_TEXT_CONFUSION_CLASSES = 25
UNCERTAIN_COUNT, MAX_UNCERTAIN_CONFIDENCE = 12, 0.9  # in the first section of the report
NO_LEARNING = "Validation chose no learning, so metrics and weights are not learned"


class Classification(task.Task):
    """A model that assigns one of several classes."""

    description = "a classifier"
    unsupported_options = ("calibrate", "maps")
    score_keys = ("accuracy", "interval", "unfamiliar", "per_class", "classes", "confusion")

    def load_training_set(self, directory: Path) -> tuple[Sequence, Any]:
        """Return the images and labels for `fit`, or for `partial_fit` of a fitted model."""
        is_fitted = hasattr(self.estimator, "bank_")
        if is_fitted:
            check_class_directories(directory, self._get_class_names())
        dataset = load_dataset(directory) if is_fitted else _load_classes(directory)
        return dataset.images.tolist(), dataset.labels

    def load_test_set(self, directory: Path) -> Dataset:
        classes = self._get_class_names()
        check_class_directories(directory, classes)
        dataset = load_dataset(directory)
        unknown = [name for name in dataset.target_names if name not in classes]
        if unknown == dataset.target_names:
            raise ValueError(f"{directory} has none of the classes {format_names(classes)}.")
        if unknown:
            log_warning(f"The model has no class {format_names(unknown)}: all count as errors.")
        return dataset

    def get_class_labels(self, dataset: Dataset) -> NDArray:
        """Return the labels of a test set as the model spells them."""
        return dataset.labels

    def _get_class_names(self) -> list[str]:
        if self.estimator.classes_.dtype.kind != "U":
            raise ValueError(
                "The model was fitted on numbers, such as a dataset's `target`, which name no "
                "directories. Fit it again on the dataset's `labels`, or with `i2cdml fit`."
            )
        return self.estimator.classes_.tolist()

    def format_contents(self) -> str:
        bank = self.estimator.bank_
        return f"{format_count(len(bank), 'image')} in {format_count(len(bank.classes), 'class')}"

    def get_withheld_reason(self) -> str | None:
        """Return why there is no true held-out accuracy, or None if there is one."""
        bank, calibration = self.estimator.bank_, self.estimator.calibration_
        if calibration.accuracy is None:
            return calibration.unknown_reason
        if task.has_split_duplicates(self.duplicate_ids, bank.labels, bank.group_ids):
            return "held-out images could match their own near-duplicates"
        return None

    def format_quality(self) -> list[str]:
        """Return what the training set says about the error rate, and warn about conflicts."""
        bank, calibration = self.estimator.bank_, self.estimator.calibration_
        _warn_about_conflicts(task.list_duplicates(self.duplicate_ids, bank.names, bank.labels))
        if reason := self.get_withheld_reason():
            return [f"Held-out accuracy: withheld, since {reason}."]
        accuracy = f"{calibration.accuracy:.1f} % (mean per class)"
        interval = format_interval(calibration.interval)
        return [f"Held-out accuracy: {accuracy}, 95% interval: {interval}."]

    def log_training_warnings(self) -> None:
        bank = self.estimator.bank_
        if len(singletons := bank.classes[bank.class_sizes < 2]):
            log_warning(f"One distinct image, too few to validate, in: {format_names(singletons)}.")
        if self.estimator.get_learning_params().learns and not self.estimator.has_learned_:
            output.log_info(f"{NO_LEARNING}.")

    def inspect(self) -> Result:
        bank, calibration = self.estimator.bank_, self.estimator.calibration_
        reason, suspects = self.get_withheld_reason(), rank_label_errors(self.estimator)
        counts, classes = np.bincount(bank.labels).tolist(), bank.classes.tolist()
        data = {
            "classes": dict(zip(classes, counts)),
            "held_out_accuracy": None if reason else calibration.accuracy,
            "interval": None if reason else calibration.interval,
            "withheld_reason": reason,
            "suspects": suspects,
            "in_two_classes": task.list_duplicates(self.duplicate_ids, bank.names, bank.labels),
        }
        lines = output.format_table([("Images", "Class"), *zip(counts, classes)])
        template = "{name}: nearer to {nearest_other} than to {label} (score {score:.1f})"
        lines += ["", *output.format_suspects("Likely label errors", template, suspects)]
        return Result(data=data, lines=lines)

    def predict_files(self, paths: Sequence, top: int, errors: list[str]) -> Iterator:
        if self.estimator.classes_.dtype.kind != "U":
            log_warning("The model was fitted on numbers, so its labels are not directory names.")
        return super().predict_files(paths, top, errors)

    def predict(self, bags: list[Bag], top: int) -> Iterator[task.Prediction]:
        answers, classes = self.estimator.answers(bags), self.estimator.classes_.tolist()
        for index, (bag, distances) in enumerate(zip(bags, answers.distances)):
            confidences = answers.probabilities[index].round(4).tolist()
            ranking = np.argsort(distances, kind="stable")[:top]
            entries = [{"label": classes[c], "confidence": confidences[c]} for c in ranking]
            row = {"path": bag.name, **entries[0], "top": entries}
            row["scores"] = dict(zip(classes, (-distances).tolist()))
            row |= task.make_score_fields(answers.strangeness[index])
            yield task.Prediction(row=row, bag=bag, nearest_images=answers.nearest_images[index])

    def get_defect_map(self, prediction: task.Prediction) -> Any:
        return None

    def group_rows(self, rows: list[dict]) -> Iterator[tuple[str, str, list[dict]]]:
        """Yield the title, the description and the `rows` of each section of the report."""
        rows = sorted(rows, key=lambda row: (row["confidence"], -row["strangeness"]))
        familiar = [row for row in rows if row["familiar"]]
        unfamiliar = [row for row in rows if not row["familiar"]]
        uncertain = [row for row in familiar if row["confidence"] < MAX_UNCERTAIN_CONFIDENCE]
        advice = "Label these next. They also appear in their classes."
        yield "Least certain", advice, uncertain[:UNCERTAIN_COUNT]
        yield "Unfamiliar", "Out of distribution: these may be of none of the classes.", unfamiliar
        for label in self.estimator.classes_.tolist():
            yield label, "", [row for row in familiar if row["label"] == label]

    def score(self, rows: list[dict], dataset: Dataset, group_ids: NDArray) -> Result:
        """Compare the predicted `rows` with the labels of `dataset`."""
        classes = list(dict.fromkeys([*self._get_class_names(), *dataset.target_names]))
        confusion, mistakes = np.zeros((len(classes), len(classes)), int), []
        for row, truth in zip(rows, dataset.labels.tolist()):
            confusion[classes.index(truth), classes.index(row["label"])] += 1
            if row["label"] != truth:
                keys = "path", "label", "confidence", "strangeness", "familiar"
                mistakes.append({key: row[key] for key in keys} | {"truth": truth})
        mistakes.sort(key=lambda mistake: -mistake["confidence"])
        names, labels = np.unique(dataset.labels, return_inverse=True)
        tested = [classes.index(name) for name in names]
        recalls = 100 * confusion.diagonal()[tested] / confusion.sum(axis=1)[tested]
        effective_counts = intervals.count_effective_images(labels, group_ids)
        data: dict[str, Any] = {
            "accuracy": round(recalls.mean(), 4),
            "interval": intervals.compute_interval(recalls, effective_counts),
            "unfamiliar": sum(not row["familiar"] for row in rows),
            "per_class": dict(zip(names.tolist(), recalls.round(2).tolist())),
            "classes": classes,
            "confusion": confusion.tolist(),
            "mistakes": mistakes,
        }
        column_count = len(classes) if len(classes) <= MAX_TEXT_CONFUSION_CLASSES else 0
        table = [["Accuracy", "Images", *range(1, column_count + 1), "True class"]]
        for number, (name, counts) in enumerate(zip(classes, confusion), start=1):
            cells = [count or "." for count in counts[:column_count]]
            table.append([data["per_class"].get(name), counts.sum(), *cells, f"{number} {name}"])
        lines = ["  {path}: predicted {label} ({confidence:.0%})".format(**m) for m in mistakes]
        lines += ["", *output.format_table(table), ""]
        lines.append(f"Unfamiliar: {format_count(data['unfamiliar'], 'image')}")
        lines.append(f"Mean per-class accuracy: {data['accuracy']:.1f} %")
        lines.append(f"95% interval: {format_interval(data['interval'])}")
        return Result(data=data, lines=lines, confusion=(confusion, classes))

    def evaluate(self, arguments: Namespace, methods: list, variants: dict, params: dict) -> Result:
        """Run `methods` with `params` under each of `variants`, on the same splits."""
        from i2cdml.experiments import evaluate

        dataset = _load_classes(arguments.dataset)
        options = {name: getattr(arguments, name) for name in ("train", "test", "ways", "folds")}
        if isinstance(arguments.dataset, Path) and not any(options.values()):
            options["folds"] = DEFAULT_FOLD_COUNT
        options["splits"] = arguments.splits or (DEFAULT_EPISODE_COUNT if arguments.ways else 1)
        options |= {name: getattr(arguments, name) for name in ("seed", "cache", "scheduler")}
        duplicates = task.check_duplicates(dataset, arguments.dataset)
        _warn_about_conflicts(duplicates["in_two_classes"])
        records = evaluate(dataset, methods, variants, **options, **params)

        runs = [run for _, run in records.groupby(["method", "variant"], sort=False)]
        names, test_counts = dataset.target_names, np.max(runs[0].test_counts.tolist(), axis=0)
        split = duplicates | {
            "folds": options["folds"] and len(dataset.folds(options["folds"], arguments.seed)),
            "ways": arguments.ways,
            "images": dict(zip(names, np.bincount(dataset.target).tolist())),
            "train_images": round(runs[0].train_images.mean()),
            "test_images": dict(zip(names, test_counts.tolist())),
            "untested": [name for name, count in zip(names, test_counts) if not count],
        }
        results = [_summarize_run(run, runs[0], dataset, arguments.ways) | split for run in runs]
        return Result(data=results, lines=_format_evaluation(results, arguments.dataset))


def rank_label_errors(classifier: Any) -> list[dict[str, Any]]:
    """Rank all training images by their doubt, and flag those that stand out.

    The doubt is the leave-one-out distance to an image's own class, less that to the nearest
    other. `score` is its robust z-score. Both are None for the only distinct image of a class.
    """
    bank, distances = classifier.bank_, classifier.left_out()
    negative_distances = np.where(bank.positive_mask, np.inf, distances)
    doubts = distances[bank.positive_mask] - negative_distances.min(axis=1)
    is_known = ~np.isnan(doubts)
    scores = np.zeros(len(bank))
    if is_known.any():
        deviations = doubts - np.median(doubts[is_known])
        scores = deviations / (MAD_TO_STD * np.median(np.abs(deviations[is_known])) or 1e-12)
    names, labels = bank.names, bank.y.tolist()
    nearest_others = bank.classes[negative_distances.argmin(axis=1)].tolist()
    return [
        {
            "name": names[image],
            "label": labels[image],
            "nearest_other": nearest_others[image],
            "doubt": float(doubts[image]) if is_known[image] else None,
            "score": round(float(scores[image]), 2) if is_known[image] else None,
            "flagged": bool(doubts[image] > 0 and scores[image] >= MIN_LABEL_ERROR_SCORE),
        }
        for image in np.argsort(-doubts, kind="stable")  # NaN sorts last
    ]


def _load_classes(source: Path | str) -> Dataset:
    """Load a dataset of at least two classes, or name the methods that need only one."""
    if isinstance(source, Path) and source.is_dir() and len(list_subdirectories(source)) < 2:
        raise ValueError(
            f"{source} must have a subdirectory for each of at least 2 classes. To learn from "
            "normal images only, use --method one-class-deep or one-class-sift."
        )
    return load_dataset(source)


def _warn_about_conflicts(groups: list[list[str]]) -> None:
    for names in groups:
        log_warning(f"Duplicates with different labels: {format_names(names)}.")


def _summarize_run(run: Any, baseline: Any, dataset: Dataset, ways: int | None) -> dict[str, Any]:
    """Summarize the records of one method, and compare them with those of the `baseline`."""
    from pandas import DataFrame

    gains = (run.accuracy.to_numpy() - baseline.accuracy.to_numpy()).round(4)
    if ways:
        interval, gain_interval = map(intervals.compute_mean_interval, (run.accuracy, gains))
    else:
        interval, gain_interval = _compute_image_intervals(run, baseline, dataset)
    result = run.iloc[0][["dataset", "method", "variant", "settings", "search"]].to_dict() | {
        "accuracy": run.accuracy.mean(),
        "interval": interval,
        "per_split": run.accuracy.tolist(),
        "seeds": run.seed.tolist(),
        "per_class": DataFrame(list(run.per_class)).mean().to_dict(),
        "unlearned_splits": int(run.has_learned.eq(False).sum()),
    }
    difference = {"mean": gains.mean(), "interval": gain_interval, "per_split": gains.tolist()}
    return result if run is baseline else result | {"difference": difference}


def _compute_image_intervals(run: Any, baseline: Any, dataset: Dataset) -> tuple[list, list]:
    """Return the 95% intervals of the accuracy of `run`, and of its gain over `baseline`."""
    from i2cdml.experiments.records import expand_test_counts

    truth = np.concatenate([expand_test_counts(counts) for counts in run.test_counts])
    hits = (np.concatenate(run.predictions.tolist()) == truth).astype(int)
    gains = hits - (np.concatenate(baseline.predictions.tolist()) == truth)
    accuracy, gain, disagreement = (
        np.array([100 * values[truth == label].mean() for label in np.unique(truth)])
        for values in (hits, gains, gains != 0)
    )
    # The expected number of independent images of each class that some split has tested.
    tested_shares = np.array(run.test_counts.tolist()) / np.bincount(dataset.target)
    coverage = 1 - np.prod(1 - tested_shares, axis=0)
    counts = coverage * intervals.count_effective_images(dataset.target, dataset.groups)
    counts = np.maximum(counts[coverage > 0], 1)
    gain_interval = intervals.compute_paired_interval(gain, disagreement, counts)
    return intervals.compute_interval(accuracy, counts), gain_interval


def _format_evaluation(results: list[dict[str, Any]], source: Path | str) -> list[str]:
    first, seeds = results[0], results[0]["seeds"]
    names = [f"{result['method']} {result['variant']}".strip() for result in results]
    if len(results) == 1:
        table = [["Accuracy", "Images", "Tested", "Class"]]
        for name, count in first["images"].items():
            table.append([first["per_class"].get(name), count, first["test_images"][name], name])
        subject = f"{names[0]} ({first['search']} search)"
        accuracy, interval = _format_estimate(first)
        conclusion = [f"Mean per-class accuracy: {accuracy} %", f"95% interval: {interval}"]
    else:
        table = [["Accuracy", "95% interval", "Difference", "95% interval", "Method"]]
        for name, result in zip(names, results):
            gain = ("", "") if result is first else _format_estimate(result["difference"], "+")
            table.append([*_format_estimate(result), *gain, name])
        subject = "Mean per-class accuracy in percent"
        conclusion = [f"Differences are from {names[0]}, paired on the same test images."]
    dataset = "demo (synthetic)" if source == "demo" else first["dataset"]
    dataset = f"the directory {source}" if isinstance(source, Path) else dataset
    seed_range = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    lines = [*output.format_table(table), "", f"{subject} on {dataset}, {seed_range}"]
    train_count = first["train_images"]
    test_count, total_count = sum(first["test_images"].values()), sum(first["images"].values())
    tested = f"Tested {test_count} of {total_count} images"
    if ways := first["ways"]:
        protocol = f"{format_count(len(seeds), 'episode')}, {ways}-way {train_count // ways}-shot."
    elif folds := first["folds"]:
        protocol = f"{tested} in {format_count(folds, 'fold')}, by models of about {train_count}."
    else:
        protocol = f"{tested}, by a model of {train_count}."
    lines += [protocol, output.format_duplicates(first["near_copies"])]
    if first["untested"]:
        lines.append(f"Classes that no split tested: {format_names(first['untested'])}.")
    for name, result in zip(names, results):
        if count := result["unlearned_splits"]:
            lines.append(f"{NO_LEARNING}: {name}, {count} of {format_count(len(seeds), 'split')}.")
    return lines + conclusion


def _format_estimate(estimate: dict[str, Any], sign: str = "") -> tuple[str, str]:
    """Return the mean and standard deviation over the splits, and the interval."""
    values = estimate["per_split"]
    deviation = f" +/- {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{np.mean(values):{sign}.1f}{deviation}", format_interval(estimate["interval"], sign)
