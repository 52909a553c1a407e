"""Result records: CSV rows that `data/README.md` describes, and the loop that completes a file."""

import inspect
import json
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline

from i2cdml._utils.files import write_csv
from i2cdml._utils.parallel import THREAD_COUNT
from i2cdml.search.byte_search import INSTRUCTIONS, PROCESSOR

type Record = dict[Any, Any]

FORMAT = 1
JSON_COLUMNS = ("settings", "solver", "per_class", "test_counts", "predictions", "per_episode")
TEXT_COLUMNS = ("dataset", "fingerprint", "method", "variant", "grids", "version")

_get_version = cache(version)


@dataclass(frozen=True, eq=False)
class RecordSpec:
    """What is known of a record before it is computed.

    `key` holds the columns that identify it in its file, and `fingerprint` identifies its images.
    """

    key: Record
    fingerprint: str
    pipeline: Pipeline

    def make_record(self, results: Record) -> Record:
        """Return the whole record for the columns `results`."""
        inputs = {"fingerprint": self.fingerprint, "settings": self._get_settings()}
        return {"format": FORMAT, "version": _get_version("i2cdml")} | self.key | inputs | results

    def is_current(self, record: Record) -> bool:
        """Return whether a stored `record` has these images and settings.

        A parameter that is newer than the record counts as having had its default value.
        """
        defaults = {
            name: _convert_to_json(parameter.default)
            for step in self.pipeline
            for name, parameter in inspect.signature(type(step)).parameters.items()
            if name not in self.key
        }
        has_settings = defaults | record["settings"] == self._get_settings()
        return has_settings and record["fingerprint"] == self.fingerprint

    def _get_settings(self) -> dict[str, Any]:
        return {
            name: _convert_to_json(value)
            for step in self.pipeline
            for name, value in step.get_params(deep=False).items()
            if name not in self.key
        }


def complete_records(
    paths: dict[RecordSpec, Path],
    compute: Callable[[list[RecordSpec]], Iterable[tuple[RecordSpec, Record]]],
) -> pd.DataFrame:
    """Return the records of the specs in `paths`, computing those that their files lack.

    `compute(missing_specs)` yields each spec with its result columns. The record replaces any
    outdated one of that key, and is saved at once, so that a run can resume.
    """
    files: dict[Path, dict[tuple, Record]] = {}
    missing = []
    for spec, path in paths.items():
        if path not in files:
            files[path] = _read_by_key(path, list(spec.key))
        stored = files[path].get(tuple(spec.key.values()))
        if not (stored and spec.is_current(stored)):
            missing.append(spec)
    for directory in {paths[spec].parent for spec in missing}:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()  # fail before the work if it is read-only
    for spec, results in compute(missing) if missing else ():
        by_key = files[paths[spec]]
        by_key[tuple(spec.key.values())] = spec.make_record(results)
        write_records([by_key[key] for key in sorted(by_key)], paths[spec])
    return pd.DataFrame(files[path][tuple(spec.key.values())] for spec, path in paths.items())


def read_records(path: str | os.PathLike) -> pd.DataFrame:
    """Read a file of records, with its JSON columns decoded."""
    converters: dict[str, Any] = dict.fromkeys(TEXT_COLUMNS, _unescape_formula)
    converters |= dict.fromkeys(JSON_COLUMNS, lambda text: json.loads(text or "null"))
    records = pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""])
    if "format" not in records or (records["format"] > FORMAT).any():
        raise ValueError(f"{path} is not a file of records, or comes from a newer i2cdml.")
    return records.assign(**records.filter(TEXT_COLUMNS).astype(str).fillna(""))


def write_records(records: list[Record], path: Path) -> None:
    """Write `records` to a CSV file atomically."""
    empty_row = dict.fromkeys(name for record in records for name in record)
    rows = [empty_row | record for record in records]
    for row in rows:
        for name in row.keys() & JSON_COLUMNS:
            row[name] = json.dumps(row[name], separators=(",", ":"))
    write_csv(rows, path)


def score_predictions(y_true: NDArray, y_pred: NDArray, class_names: list[str]) -> Record:
    """Return a record's accuracy columns. `y_true` and `y_pred` index into `class_names`."""
    counts = np.bincount(y_true, minlength=len(class_names))
    tested = np.flatnonzero(counts)
    recalls = 100 * np.bincount(y_true, y_pred == y_true)[tested] / counts[tested]
    return {
        "accuracy": round(float(recalls.mean()), 4),
        "per_class": dict(zip([class_names[label] for label in tested], recalls.round(2).tolist())),
        "test_counts": counts.tolist(),
        "predictions": y_pred[np.argsort(y_true, kind="stable")].tolist(),
    }


def expand_test_counts(test_counts: list[int]) -> NDArray:
    """Return the true class index of each of a record's `predictions`."""
    return np.repeat(np.arange(len(test_counts)), test_counts)


def get_hardware() -> str:
    """Describe the processor, its instruction set and the thread count."""
    return f"{platform.machine()} {PROCESSOR}, {INSTRUCTIONS}, {THREAD_COUNT} threads"


def _read_by_key(path: Path, key_columns: list[str]) -> dict[tuple, Record]:
    if not path.exists():
        return {}
    records = read_records(path)
    if absent := {*key_columns, "fingerprint", "settings"} - set(records):
        raise ValueError(f"{path} holds another study's records: it lacks {sorted(absent)}.")
    rows = records.astype(object).where(records.notna(), None).to_dict("records")
    return {tuple(row[name] for name in key_columns): row for row in rows}


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_csv` puts before text that looks like a formula."""
    return re.sub(r"^'(?=\s*[=+@-])", "", text)


def _convert_to_json(value: Any) -> Any:
    """Return a parameter's value as JSON can hold it. Matrices and generators become a hash."""
    if isinstance(value, np.random.RandomState) or getattr(value, "ndim", 0) > 1:
        return f"{type(value).__name__} {joblib.hash(value)}"
    if isinstance(value, np.ndarray | np.generic):
        return _convert_to_json(value.tolist())
    if isinstance(value, tuple | list | range):
        return [_convert_to_json(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
