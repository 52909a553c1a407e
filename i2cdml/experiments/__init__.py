"""Run methods on random splits, and keep the results as records."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator

from i2cdml._utils.validation import NONE, require_integer
from i2cdml.datasets import Dataset, load_dataset
from i2cdml.experiments import studies
from i2cdml.experiments.records import Record, RecordSpec, complete_records, read_records
from i2cdml.experiments.studies import Experiment, MethodConfig
from i2cdml.experiments.trials import Trial, build_pipeline, plan_trials, run_trials
from i2cdml.methods import get_steps_by_setting

__all__ = ["evaluate", "read_records", "reproduce_study"]


def evaluate(
    dataset: Dataset | str | os.PathLike,
    methods: Any,
    variants: dict[str, dict[str, Any]] | None = None,
    *,
    train: int | None = None,
    test: int | None = None,
    folds: int | None = None,
    ways: int | None = None,
    splits: int = 1,
    seed: int = 0,
    cache: bool = True,
    scheduler: str | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Score `methods` on random splits of `dataset`, and return a record per split and method.

    A `Describer` at the start of a pipeline describes each image once for all splits and methods.
    `NBNN` and `I2CDML` also share their matches.

    Parameters
    ----------
    dataset : a Dataset, or what `load_dataset` takes
    methods : one method, a list of them, or a dict from names to methods
        Each is a name, as for `make_method`, or a scikit-learn pipeline or classifier that takes
        the dataset's `images`.
    variants : dict
        Labels with settings. Each method runs under each, and takes the settings that it has. A
        method that has none of a variant's settings is a baseline, and runs once, with no label.
    train, test : int
        Images per class. By default, the dataset's protocol.
    folds : int
        Cross-validate instead: each image is tested once, by a model of the other folds.
    ways : int
        Make each split a few-shot episode of this many random classes. `train` is then the number
        of shots, 1 by default, and `test` is 15 or as many as the smallest class allows.
    splits, seed : int
        Split k uses the seed `seed + k`.
    cache : bool
        Whether to use the disk cache. Your own describers and classifiers never do.
    scheduler : str
        The address of a Dask scheduler, whose workers must see the images at the same paths.
    **settings
        For every method that has them, as for `make_method`.

    Returns
    -------
    DataFrame
        The columns that `read_records` gives, and `has_learned`: False where validation chose no
        learning, and None for a method that learns no distance.

    Examples
    --------
    >>> sweep = {"low": {"tradeoff": 0.5}, "high": {"tradeoff": 0.9}}
    >>> records = evaluate("demo", ["nbnn", "i2cdml"], sweep, train=3, test=2, cache=False)
    >>> records[["method", "variant"]].to_numpy().tolist()
    [['nbnn', ''], ['i2cdml', 'low'], ['i2cdml', 'high']]
    """
    require_integer(1).check("splits", splits)
    require_integer(0).check("seed", seed)
    for name, value, minimum in [("train", train, 1), ("test", test, 1), ("ways", ways, 2)]:
        (require_integer(minimum) | NONE).check(name, value)
    if folds is not None and (train or test or ways):
        raise ValueError("`folds` cannot be combined with `train`, `test` or `ways`.")
    experiment = Experiment(
        configs=_make_configs(_name_methods(methods), variants or {"": {}}, settings),
        seeds=range(seed, seed + splits),
        train=train,
        test=test,
        folds=folds,
        ways=ways,
    )
    data = dataset if isinstance(dataset, Dataset) else load_dataset(dataset)
    trials = plan_trials(data, experiment)
    records = dict(run_trials(trials, cache, scheduler))
    table = pd.DataFrame(records[trial] for trial in trials)
    return table.assign(has_learned=table.solver.map(_get_has_learned).astype(object))


def reproduce_study(
    dataset_names: list[str],
    study: str | None,
    output_directory: Path,
    splits_directory: Path | None = None,
    split_count: int | None = None,
    cache: bool = True,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Return the records of `study`, computing those that `output_directory` lacks.

    If `study` is None, the paper's experiments run. Empty `dataset_names` stand for all datasets.
    """
    trials: dict[RecordSpec, Trial] = {}
    paths = {}
    for name in dataset_names or studies.get_dataset_names(study):
        data = load_dataset(name)
        experiment = studies.get_experiment(data.name, study)
        experiment = replace(experiment, seeds=experiment.seeds[:split_count])
        for trial in plan_trials(data, experiment, splits_directory):
            trials[trial.spec] = trial
            paths[trial.spec] = output_directory / studies.get_file_name(data.name, study)

    def compute(specs: list[RecordSpec]) -> Iterator[tuple[RecordSpec, Record]]:
        for trial, record in run_trials([trials[spec] for spec in specs], cache, scheduler):
            yield trial.spec, record

    return complete_records(paths, compute)


def _name_methods(methods: Any) -> dict[str, Any]:
    """Return `methods` by name. An estimator is named after the classes of its steps."""
    if isinstance(methods, Mapping):
        return {str(name): method for name, method in methods.items()}
    named: dict[str, Any] = {}
    for method in [methods] if isinstance(methods, str | BaseEstimator) else methods:
        if isinstance(method, str):
            named[method] = method
        else:
            name = " + ".join(type(step).__name__ for step in build_pipeline(method))
            named[f"{name} ({len(named) + 1})" if name in named else name] = method
    return named


def _make_configs(
    methods: dict[str, Any], variants: dict[str, dict], settings: dict[str, Any]
) -> list[MethodConfig]:
    if not methods:
        raise ValueError("`methods` must contain at least 1 method, got 0.")
    accepted = {name: get_steps_by_setting(build_pipeline(each)) for name, each in methods.items()}
    known = list(dict.fromkeys(key for keys in accepted.values() for key in keys))
    for key in [*settings, *(key for changes in variants.values() for key in changes)]:
        if key not in known:
            raise ValueError(
                f"{' or '.join(methods)} has no setting {key!r}. Choose from {', '.join(known)}."
            )
    configs = {}
    for label, changes in variants.items():
        for name, method in methods.items():
            applied = {k: v for k, v in (settings | changes).items() if k in accepted[name]}
            variant = "" if changes and changes.keys().isdisjoint(applied) else label
            configs[name, variant] = MethodConfig(name, applied, variant, estimator=method)
    return list(configs.values())


def _get_has_learned(solver: list[dict]) -> bool | None:
    flags = [component["has_learned"] for component in solver if "has_learned" in component]
    return any(flags) if flags else None
