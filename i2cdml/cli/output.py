"""Print or write the result of a command. Results go to standard output, and logs to stderr."""

import csv
import json
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Any

from i2cdml._utils.files import open_atomic
from i2cdml._utils.text import escape_control_characters, escape_formula

CREATOR = "i2cdml"  # in the metadata of each figure
FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")
FIGURE_DPI = 220
MAX_LISTED_SUSPECTS = 20  # in the text of `inspect`
#: Patterns that recognize our own output, in the first and last `SIGNATURE_BYTES` of a file.
SIGNATURES = {
    "model": [rb"PK\x03\x04.{26}header\.npy"],
    "prediction": [
        rb"(\xef\xbb\xbf)?path,((label|confidence)(_\d+)?,)*strangeness,familiar\r?\n",
        rb'\[\s+\{\s+"path": "[^\n]*\n\s+"(label|strangeness)": .*?"familiar": ',
        rb'<!doctype html>.{,200}<meta name="generator" content="i2cdml">',
    ],
    "figure": [
        rb"\x89PNG.{,200}tEXtCreator\0i2cdml",
        rb"\xff\xd8.{,100}\xff\xfe..i2cdml",
        rb"<\?xml.{,1000}<dc:title>i2cdml</dc:title>",
        rb"%PDF.*/Creator \(i2cdml\)[^>]*>>\nendobj\nxref",
    ],
}
SIGNATURE_BYTES = 2**18


@dataclass
class Result:
    """The outcome of one command."""

    data: Any = None  # what `--json` prints
    lines: list[str] = field(default_factory=list)  # the same as text
    messages: list[str] = field(default_factory=list)  # for standard error
    errors: list[str] = field(default_factory=list)  # that did not stop the command
    figure: Any = None  # a Matplotlib figure, for `-o`
    confusion: Any = None  # or counts and class names, to draw as that figure
    rows: Iterator[dict[str, Any]] | None = None  # predictions, which are computed on demand
    report: Any = None  # a `Report` that is filled while `rows` is consumed


def print_result(result: Result, as_json: bool, output: Path | None) -> None:
    """Print `result`, and write any figure, rows or report to `output`."""
    try:
        if output and (result.figure or result.confusion):
            _write_figure(result, output)
        if result.rows is None:
            for line in json.dumps(result.data, indent=2).split("\n") if as_json else result.lines:
                print(escape_control_characters(line))
        elif output:
            _write_predictions(result.rows, result.report, as_json, output)
        else:
            _stream_rows(result.rows, sys.stdout, as_json)
        sys.stdout.flush()
    finally:
        for error in result.errors:
            log_error(error)
    log_info(*result.messages)


def log_info(*lines: str) -> None:
    for line in lines:
        print(escape_control_characters(line), file=sys.stderr)


def log_warning(text: str) -> None:
    log_info(f"i2cdml: warning: {text}")


def log_error(text: str, *details: str) -> None:
    log_info(f"i2cdml: error: {text}", *(f"  {line}" for line in details))


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 image" or "2 classes"."""
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{'' if count == 1 else suffix}"


def format_interval(interval: list[float] | None, sign: str = "") -> str:
    return " to ".join(f"{bound:{sign}.1f}" for bound in interval) if interval else "unknown"


def format_table(rows: Sequence[Sequence[Any]]) -> list[str]:
    """Right-align all columns but the last, which holds names. None becomes a dash."""
    cells = [
        ["-" if x is None else f"{x:.1f}" if isinstance(x, float) else str(x) for x in row]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in cells]


def format_duplicates(groups: list[list[str]]) -> str:
    """Return a sentence that counts `groups` of near-duplicates."""
    found = f"{sum(map(len, groups))} images in {format_count(len(groups), 'group')}"
    return f"Near-duplicates: {found if groups else 'none found'}."


def format_suspects(title: str, template: str, suspects: list[dict]) -> list[str]:
    """Return the first of the flagged `suspects`, each formatted by `template`."""
    flagged = [suspect for suspect in suspects if suspect["flagged"]]
    lines = [f"{title}: {len(flagged) or 'none'}"]
    lines += [f"  {template.format(**suspect)}" for suspect in flagged[:MAX_LISTED_SUSPECTS]]
    if len(flagged) > MAX_LISTED_SUSPECTS:
        lines.append(f"  and {len(flagged) - MAX_LISTED_SUSPECTS} more, which --json lists")
    return lines


def check_output(path: Path, kind: str) -> None:
    """Refuse `path` unless it is new, empty, or our own earlier output of the same `kind`."""
    if kind == "figure" and path.suffix.lower() not in FIGURE_SUFFIXES:
        raise ValueError(f"A figure must end in one of {', '.join(FIGURE_SUFFIXES)}, got {path}.")
    if (path.exists() and not path.is_file()) or not os.access(path.resolve().parent, os.W_OK):
        raise OSError(
            f"Cannot write {path}: it is no file, or its directory is missing or read-only."
        )
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        content = file.read(SIGNATURE_BYTES)
        file.seek(max(len(content), path.stat().st_size - SIGNATURE_BYTES))
        content += file.read()
    if not any(re.match(pattern, content, re.DOTALL) for pattern in SIGNATURES[kind]):
        raise ValueError(
            f"{path} exists, and is not a {kind} file that i2cdml wrote. Choose another name, or "
            "delete the file first."
        )


def _write_figure(result: Result, path: Path) -> None:
    from i2cdml.plots import draw_confusion_matrix

    figure = result.figure or draw_confusion_matrix(*result.confusion)
    suffix = path.suffix.lower()[1:]
    options: dict[str, Any] = {"metadata": {"Creator": CREATOR}}
    if suffix in ("jpg", "jpeg"):
        options = {"pil_kwargs": {"comment": CREATOR}}
    with open_atomic(path) as file:
        figure.savefig(file, format=suffix, dpi=FIGURE_DPI, **options)


def _write_predictions(rows: Iterator[dict], report: Any, as_json: bool, path: Path) -> None:
    """Write `rows` to `path`. Earlier output stays until there is a row to replace it."""
    if (first_row := next(rows, None)) is None:
        return
    if report:
        try:
            row_count = 1 + sum(1 for _ in rows)
        finally:  # so that Ctrl-C keeps the images that are done
            with open_atomic(path) as report_file:
                report_file.write(report.render().encode())
    else:
        as_json = as_json or path.suffix.lower() == ".json"
        # Excel needs the byte-order mark to read UTF-8.
        with path.open("w", encoding="utf-8" if as_json else "utf-8-sig", newline="") as file:
            row_count = _stream_rows(chain([first_row], rows), file, as_json)
    log_info(f"Wrote {path}: {format_count(row_count, 'prediction')}.")


def _stream_rows(rows: Iterable[dict], file: IO[str], as_json: bool) -> int:
    """Write and flush each row as it arrives, and return their number."""
    writer = csv.writer(file, lineterminator="\n")
    row_count = 0
    try:
        for row in rows:
            if as_json:
                separator = ",\n" if row_count else "[\n"
                file.write(separator + textwrap.indent(json.dumps(row, indent=2), "  "))
            else:
                columns = _flatten_row(row)
                writer.writerows([columns.values()] if row_count else [columns, columns.values()])
            row_count += 1
            file.flush()
    finally:  # so that the JSON is valid after Ctrl-C
        if as_json:
            file.write("\n]\n" if row_count else "[]\n")
    return row_count


def _flatten_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return the CSV columns of one prediction."""
    columns = {"path": row["path"]}
    for rank, entry in enumerate(row.get("top", []), start=1):
        columns |= {f"{key}_{rank}" if rank > 1 else key: value for key, value in entry.items()}
    columns |= {"strangeness": row["strangeness"], "familiar": json.dumps(row["familiar"])}
    return {
        key: escape_formula(escape_control_characters(value)) if isinstance(value, str) else value
        for key, value in columns.items()
    }
