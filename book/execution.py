"""Execute chapters with papermill: their parameters, parallel runs, the cache, and sweeps."""

import hashlib
import itertools
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import joblib
import jupytext
import nbformat
import pandas as pd
import papermill
import yaml
from traitlets.config import Config

ROOT = Path(__file__).resolve().parents[1]
TOC = yaml.safe_load((ROOT / "_toc.yml").read_text("utf-8"))
PARTS = {"": [TOC["root"]]} | {
    part["caption"]: [chapter["file"] for chapter in part["chapters"]]
    for part in TOC["parts"]
}
CHAPTERS = {
    path.stem: path
    for pages in PARTS.values()
    for page in pages
    if (path := ROOT / f"{page}.py").exists()
}
# An edition of the book passes these only the parameters that no other chapter has.
# On a real dataset the first two run for many minutes, and the last needs normal and
# defective images in place of classes.
FIXED_DATASET_CHAPTERS = ("scenes", "caltech", "defects")
# What a chapter's output depends on, besides its own source and its images.
DEPENDENCY_PATTERNS = (
    "book/execution.py",
    "book/support/**/*.py",
    "i2cdml/**/*.py",
    "data/**/*.csv",
    "data/**/*.json",
)
COLLAPSED_TAGS = {"solution": "the solution", "check": "the check and its result"}


@dataclass(frozen=True)
class Job:
    """One execution of a chapter. `name` identifies it in progress messages."""

    name: str
    source: Path
    parameters: dict
    output: Path


def read_defaults(chapter):
    """Return the values of the chapter's `parameters` cell, by name."""
    defaults = {}
    for cell in jupytext.read(CHAPTERS[chapter]).cells:
        if "parameters" in cell.metadata.get("tags", []):
            exec(cell.source, {}, defaults)
    return defaults


def parse_value(text, default):
    """Convert `text` to the type of `default`. A default of None accepts any number."""
    if isinstance(default, list | tuple):
        items = text.strip("[]()").replace(",", " ").split()
        return [parse_value(item, default[0] if default else None) for item in items]
    if isinstance(default, bool):
        return bool(["false", "true"].index(text.lower()))
    if default is None:
        return int(text) if text.isdigit() else float(text)
    return type(default)(text)


def check_names(pairs, known_names):
    """Exit if a (name, text) pair has an unknown name, which papermill would ignore."""
    for name, _ in pairs:
        if name not in known_names:
            choices = ", ".join(known_names)
            sys.exit(f"Unknown parameter {name!r}. Choose from: {choices}.")


def parse_parameters(pairs, defaults):
    """Return the distinct values of each name among the (name, text) `pairs`."""
    check_names(pairs, defaults)
    values = {}
    for name, text in pairs:
        default = defaults[name]
        try:
            value = parse_value(text, default)
        except ValueError:
            type_name = "int or float" if default is None else type(default).__name__
            sys.exit(
                f"The parameter {name!r} takes a value of type {type_name}, not {text!r}."
            )
        if value not in values.setdefault(name, []):
            values[name].append(value)
    return values


def assign_parameters(pairs):
    """Return each chapter's parameters for one edition of the book.

    A value that equals the chapter's default is omitted, because the page shows every
    injected parameter.
    """
    defaults = {chapter: read_defaults(chapter) for chapter in CHAPTERS}
    check_names(pairs, sorted(set().union(*defaults.values())))
    live_chapters = defaults.keys() - FIXED_DATASET_CHAPTERS
    shared_names = {name for chapter in live_chapters for name in defaults[chapter]}
    assigned = {}
    for chapter, chapter_defaults in defaults.items():
        names = chapter_defaults.keys()
        if chapter in FIXED_DATASET_CHAPTERS:
            names -= shared_names
        chapter_pairs = [pair for pair in pairs if pair[0] in names]
        assigned[chapter] = {}
        for name, values in parse_parameters(chapter_pairs, chapter_defaults).items():
            if len(values) > 1:
                sys.exit(
                    f"The parameter {name!r} has {len(values)} values. "
                    "A sweep needs the name of one chapter."
                )
            if values[0] != chapter_defaults[name]:
                assigned[chapter][name] = values[0]
    return assigned


def clean_metadata(notebook):
    """Remove papermill's timings and local paths, and collapse solutions and checks."""
    notebook.metadata.pop("papermill")
    notebook.metadata.pop("jupytext", None)
    previous_tags = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "injected-parameters" in tags and "remove-cell" in previous_tags:
            tags.append("remove-cell")
        cell.metadata = {"tags": tags}
        for tag in COLLAPSED_TAGS.keys() & tags:
            cell.metadata["tags"].append("hide-cell")
            cell.metadata["mystnb"] = {
                "code_prompt_show": f"Show {COLLAPSED_TAGS[tag]}",
                "code_prompt_hide": f"Hide {COLLAPSED_TAGS[tag]}",
            }
        previous_tags = tags


def execute_job(job, show_progress_bar):
    """Execute `job`. Return it, its duration in seconds, and a failed cell's error or None.

    After a failure, `job.output` holds the notebook up to the failed cell.
    """
    print(f"Executing {job.name}", flush=True)
    start_time = time.monotonic()
    job.output.parent.mkdir(parents=True, exist_ok=True)
    jupytext.write(jupytext.read(job.source), job.output, fmt="ipynb")
    with tempfile.TemporaryDirectory() as socket_directory:
        # With Unix sockets, the kernel needs no network port.
        ipc_options = {"transport": "ipc", "ip": f"{socket_directory}/kernel"}
        config = Config({"KernelManager": ipc_options if os.name == "posix" else {}})
        try:
            notebook = papermill.execute_notebook(
                job.output,
                job.output,
                job.parameters,
                progress_bar=show_progress_bar,
                config=config,
                # Shutdown interrupts the idle kernel, which would log that as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )
        except papermill.PapermillExecutionError as error:
            return job, time.monotonic() - start_time, str(error)
    clean_metadata(notebook)
    nbformat.write(notebook, job.output)
    return job, time.monotonic() - start_time, None


def run_jobs(jobs, worker_count):
    """Execute `jobs` in parallel, print the progress, and yield each job that succeeds.

    joblib divides the cores' threads among the workers, whose kernels inherit that
    limit. If any job fails, exit with the errors once all the others have finished.
    """
    worker_count = max(1, min(worker_count, len(jobs)))
    show_progress_bar = worker_count == 1 and sys.stderr.isatty()
    parallel = joblib.Parallel(
        worker_count, return_as="generator_unordered", batch_size=1, pre_dispatch="all"
    )
    tasks = (joblib.delayed(execute_job)(job, show_progress_bar) for job in jobs)
    errors = []
    for count, (job, seconds, error) in enumerate(parallel(tasks), start=1):
        status = "failed" if error else "finished"
        print(
            f"[{count}/{len(jobs)}] {job.name} {status} in {seconds:.0f} s", flush=True
        )
        if error:
            errors.append(f"A cell failed in {job.output}.{error}")
        else:
            yield job
    if errors:
        sys.exit("\n".join(errors))


def compute_hash(parts):
    """Return a short hexadecimal hash of the byte strings in `parts`."""
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


def compute_fingerprint(chapter):
    """Return a hash of the chapter's source and of the files in `DEPENDENCY_PATTERNS`."""
    paths = [path for pattern in DEPENDENCY_PATTERNS for path in ROOT.glob(pattern)]
    return compute_hash(p.read_bytes() for p in [CHAPTERS[chapter], *sorted(paths)])


def execute_cached(parameters_by_chapter, cache_directory, worker_count):
    """Return the path of each executed chapter, executing those that are not cached.

    The cache keeps one notebook for each chapter and set of parameters. A chapter on a
    directory of images is always executed, because the images may have changed.
    """
    paths, jobs = {}, []
    for chapter, parameters in parameters_by_chapter.items():
        stem = f"{chapter}-{compute_hash([repr(parameters).encode()])}"
        paths[chapter] = (
            cache_directory / f"{stem}-{compute_fingerprint(chapter)}.ipynb"
        )
        uses_directory = (
            "dataset" in parameters and Path(parameters["dataset"]).is_dir()
        )
        if uses_directory or not paths[chapter].exists():
            output = cache_directory / f"{stem}.ipynb"
            source = CHAPTERS[chapter]
            jobs.append(
                Job(name=chapter, source=source, parameters=parameters, output=output)
            )
    # The first chapters are the shortest. Started last, they keep every worker busy.
    for job in run_jobs(jobs[::-1], worker_count):
        for outdated_path in cache_directory.glob(f"{job.output.stem}-*.ipynb"):
            outdated_path.unlink()
        job.output.replace(paths[job.name])
    return paths


def read_results(path):
    """Return the numbers that the executed notebook at `path` passed to `report_results`."""
    results = {}
    for cell in nbformat.read(path, as_version=4).cells:
        for output in cell.get("outputs", []):
            results |= output.get("metadata", {}).get("i2cdml_results", {})
    return results


def run_sweep(chapter, values, output_directory, worker_count):
    """Execute `chapter` for each combination of `values`, a list for each parameter.

    `output_directory` receives the notebooks and `results.csv`, which has a row for each
    notebook that succeeded.
    """
    swept_names = [name for name in values if len(values[name]) > 1]
    jobs = []
    for number, combination in enumerate(itertools.product(*values.values()), start=1):
        parameters = dict(zip(values, combination))
        label = ",".join(f"{name}={parameters[name]}" for name in swept_names)
        stem = re.sub(r"[^\w=,.-]+", "_", label, flags=re.ASCII)[:100]
        output = output_directory / f"{number}-{stem}.ipynb"
        source = CHAPTERS[chapter]
        jobs.append(
            Job(name=label, source=source, parameters=parameters, output=output)
        )
    rows = {}
    try:
        for job in run_jobs(jobs, worker_count):
            swept_values = {name: job.parameters[name] for name in swept_names}
            rows[job.output.name] = swept_values | read_results(job.output)
    finally:  # A failure or an interrupt must not lose the finished rows.
        if rows:
            names = [job.output.name for job in jobs if job.output.name in rows]
            table = pd.DataFrame([rows[name] for name in names])
            print(table.to_string(index=False, float_format="{:.4g}".format))
            table_path = output_directory / "results.csv"
            table.assign(notebook=names).to_csv(table_path, index=False)
            print(f"Wrote {table_path}, beside the notebooks")
