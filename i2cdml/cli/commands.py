"""One function for each command, from the parsed arguments to a `Result`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, product
from pathlib import Path
from typing import Any

from sklearn.base import is_outlier_detector
from sklearn.pipeline import Pipeline

from i2cdml._utils.files import lock_file, open_atomic
from i2cdml._utils.text import format_names
from i2cdml._utils.validation import validate_params
from i2cdml.cli.classification import Classification
from i2cdml.cli.detection import AnomalyDetection
from i2cdml.cli.output import Result, check_output, format_count, format_duplicates
from i2cdml.cli.report import MapWriter, Report
from i2cdml.cli.task import list_duplicates
from i2cdml.datasets.directories import find_images
from i2cdml.features.image_record import ImageRecord
from i2cdml.methods import DETECTORS, METHODS, get_default_method, get_steps_by_setting, make_method
from i2cdml.storage import load_model, write_model

SHORTHAND_OPTIONS = ("grids", "max_side", "exact", "network")  # for `--set`
KEYWORDS = {"true": True, "false": False, "none": None}


def run_evaluate(arguments: Namespace) -> Result:
    default = get_default_method() if isinstance(arguments.dataset, Path) else "i2cdml"
    methods = [name.strip() for name in (arguments.method or default).split(",")]
    values = parse_settings(arguments, methods)
    swept = {name: values[name] for name in values if len(values[name]) > 1}
    params = {name: values[name][0] for name in values if name not in swept}
    combinations = [dict(zip(swept, combination)) for combination in product(*swept.values())]
    variants = {format_settings(changes): changes for changes in combinations}
    tasks = [_make_task(make_method(method), arguments) for method in methods]
    if len(set(map(type, tasks))) > 1:
        raise ValueError(f"--method mixes classifiers and detectors: {arguments.method}.")
    result = tasks[0].evaluate(arguments, methods, variants, params)
    return result if len(result.data) > 1 else replace(result, data=result.data[0])


def run_fit(arguments: Namespace) -> Result:
    method = arguments.method or get_default_method()
    values = parse_settings(arguments, [method])
    if repeated := [name for name in values if len(set(values[name])) > 1]:
        raise ValueError(f"`{repeated[0]}` is set more than once. Only `evaluate` compares values.")
    if (METHODS | DETECTORS)[method].is_baseline:
        raise ValueError(f"{method} is a baseline for `evaluate`, and cannot be saved.")
    check_output(arguments.output, "model")
    task = _make_task(make_method(method, **{name: values[name][0] for name in values}), arguments)
    images, labels = task.load_training_set(arguments.directory)
    calibration_set = arguments.calibrate and task.load_test_set(arguments.calibrate)
    with open_atomic(arguments.output) as file:
        task.estimator.fit(task.describer.transform(images), labels)
        if calibration_set:
            task.calibrate(calibration_set)
        write_model(task.model, file)
    task.log_training_warnings()
    messages = [f"Wrote {arguments.output}: {method} on {task.format_contents()}."]
    if skipped := task.estimator.changes_.skipped:
        messages.append(f"Skipped {format_count(skipped, 'image')} as repeated or unusable.")
    return Result(messages=messages + _format_diagnostics(task))


def run_update(arguments: Namespace) -> Result:
    check_output(arguments.output, "model")
    # A concurrent update of the same file waits here, and then starts from this one's result.
    with lock_file(arguments.output), open_atomic(arguments.output) as file:
        task = _open_task(arguments)
        images, labels = task.load_training_set(arguments.directory)
        task.estimator.partial_fit(task.describer.transform(images), labels)
        write_model(task.model, file)
    task.log_training_warnings()
    changes = task.estimator.changes_
    messages = [
        *(f"New class: {label}." for label in changes.new_classes),
        *(f"Moved {name} from {old} to {format_names(new)}." for name, old, new in changes.moved),
        *(f"Removed the class {label}: all its images moved." for label in changes.removed_classes),
        f"Added {format_count(changes.added, 'image')}, and skipped {changes.skipped}.",
        f"Wrote {arguments.output}: {task.format_contents()}.",
    ]
    if task.estimator.bank_.duplicate_ids is not None:  # or finding them would outlast the update
        messages += _format_diagnostics(task)
    return Result(messages=messages)


def run_inspect(arguments: Namespace) -> Result:
    task = _make_task(load_model(arguments.model), arguments)
    settings = {type(step).__name__: step.get_params() for step in task.steps}
    settings[type(task.estimator).__name__] = task.estimator.fitted_params_
    duplicates = list_duplicates(task.duplicate_ids, task.estimator.bank_.names)
    lines = [task.format_contents(), *task.format_quality(), ""]
    lines += [f"{name}: {format_settings(params)}" for name, params in settings.items()]
    lines += ["", format_duplicates(duplicates), *(f"  {', '.join(names)}" for names in duplicates)]
    data = {"images": len(task.estimator.bank_), "settings": settings, "near_copies": duplicates}
    details = task.inspect()
    return Result(data=data | details.data, lines=[*lines, "", *details.lines])


def run_predict(arguments: Namespace) -> Result:
    result, paths, output = Result(), [], arguments.output
    for path in chain.from_iterable(arguments.images):
        images = list(find_images(path)) if path.is_dir() else [path]
        paths += images
        if not images:
            result.errors.append(f"{path} has no images.")
    if output:
        check_output(output, "prediction")
    task = _open_task(arguments)
    if output and output.suffix.lower() in (".html", ".htm") and not arguments.json:
        result.report = Report(task, paths)
    map_writer = arguments.maps and MapWriter(task, paths, arguments.maps)

    def iterate_rows() -> Iterator[dict[str, Any]]:
        for prediction in task.predict_files(paths, arguments.top, result.errors):
            for sink in filter(None, [map_writer, result.report]):
                try:
                    sink.add(prediction)
                except MemoryError:
                    result.errors.append(f"{prediction.row['path']} is too large to draw.")
            yield prediction.row

    result.rows = iterate_rows()
    return result


def run_score(arguments: Namespace) -> Result:
    if arguments.output:
        check_output(arguments.output, "figure")
    task, directory = _open_task(arguments), arguments.directory
    dataset = task.load_test_set(directory)
    paths = [directory / Path(path).relative_to(directory.absolute()) for path in dataset.images]
    rows, records, errors = {}, [], list[str]()
    for prediction in task.predict_files(paths, 1, errors):
        rows[prediction.row["path"]] = prediction.row
        records.append(replace(ImageRecord.from_bag(prediction.bag), name=prediction.row["path"]))
    if not rows:
        return Result(errors=errors)
    dataset = dataset.take([str(path) in rows for path in paths])
    is_counted, group_ids, fields = task.find_leakage(records, task.get_class_labels(dataset))
    counted_rows = list(compress(rows.values(), is_counted))
    if counted_rows:
        reason, result = None, task.score(counted_rows, dataset.take(is_counted), group_ids)
        error_count = format_count(len(result.data["mistakes"]), "error")
        heading = f"{error_count} in {format_count(len(counted_rows), 'image')}"
    else:
        reason = "every test image is a duplicate of a training image"
        result = Result(data=dict.fromkeys(task.score_keys) | {"mistakes": []})
        heading = f"The result is withheld, since {reason}."
    data = result.data | fields | {"images": len(counted_rows), "withheld_reason": reason}
    lines = [format_duplicates(fields["near_copies"]), heading, *result.lines]
    return replace(result, data=data, lines=lines, errors=errors)


def run_explain(arguments: Namespace) -> Result:
    from i2cdml.explanations import explain

    check_output(arguments.output, "figure")
    explanation = explain(_open_task(arguments).model, arguments.image, arguments.against)
    return Result(lines=explanation.format_summary(), figure=explanation.figure())


def run_reproduce(arguments: Namespace) -> Result:
    from i2cdml.experiments import defects, reproduce_study

    names, study, output = arguments.datasets, arguments.study, arguments.output
    options = {"split_count": arguments.splits, "cache": arguments.cache}
    if study != defects.STUDY:
        options["scheduler"] = arguments.scheduler
        records = reproduce_study(names, study, output, arguments.lists, **options)
        groups = records.groupby(["dataset", "variant", "grids", "method"])
        summary = groups.accuracy.agg(["mean", "std", "count"])
    elif arguments.scheduler:
        raise ValueError(f"The study {study!r} takes no --scheduler.")
    else:
        summary = defects.reproduce_study(names, output, **options)
    return Result(lines=summary.round(1).to_string(na_rep="").split("\n"))


def parse_settings(arguments: Namespace, methods: list[str]) -> dict[str, list]:
    """Return the validated values that `--set` and its shorthands give to each parameter."""
    owners: dict[str, Any] = {}
    for method in methods:
        owners |= get_steps_by_setting(make_method(method))
    defaults = {name: getattr(owner, name) for name, owner in owners.items()}
    shorthands = {name: getattr(arguments, name) for name in SHORTHAND_OPTIONS}
    values: dict[str, list] = {}
    for name, text in [*shorthands.items(), *arguments.set]:
        if text is None:
            continue
        if name not in owners:
            subject, choices = " or ".join(methods), ", ".join(owners)
            raise ValueError(f"{subject} has no setting {name!r}. Choose from {choices}.")
        if name == "network" and Path(text).is_dir():  # so that a saved model can find it
            text = str(Path(text).absolute())
        value = _parse_value(text, defaults[name])
        validate_params(owners[name].set_params(**{name: value}))
        values.setdefault(name, []).append(value)
    return values


def format_settings(settings: dict[str, Any]) -> str:
    """Return `settings` as `--set` takes them, separated by spaces."""
    assignments = []
    for name, value in settings.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        assignments.append(f"{name}={text.lower() if isinstance(value, bool | None) else text}")
    return " ".join(assignments)


def _parse_value(text: str, default: Any) -> Any:
    """Convert `text` to the type of `default`. Text that does not convert fails validation."""
    if isinstance(default, str):
        return text
    if isinstance(default, tuple):
        parts = [part.strip() for part in text.strip("()[]").split(",")]
        return tuple(_parse_value(part, None) for part in parts if part)
    with suppress(ValueError):
        return int(text) if text.isdigit() and not isinstance(default, float) else float(text)
    return KEYWORDS.get(text.lower(), text)


def _make_task(model: Any, arguments: Namespace) -> Any:
    """Wrap `model` in the task of its kind, which must support the options in `arguments`."""
    task = AnomalyDetection(model) if is_outlier_detector(model) else Classification(model)
    for option in task.unsupported_options:
        if getattr(arguments, option, None):
            raise ValueError(f"--{option} does not apply to {task.description}.")
    return task


def _open_task(arguments: Namespace) -> Any:
    if not isinstance(model := load_model(arguments.model), Pipeline):
        raise ValueError(f"{arguments.model} has no describer, so it cannot read images.")
    return _make_task(model, arguments)


def _format_diagnostics(task: Any) -> list[str]:
    duplicates = list_duplicates(task.duplicate_ids, task.estimator.bank_.names)
    lines = [f"{format_duplicates(duplicates)} `i2cdml inspect` lists them."] if duplicates else []
    return lines + task.format_quality()
