"""The commands beside release 0.3.0, which is extracted from this repository's history.

Each measure runs both versions as new processes, so its times include start-up.
"""

import io
import shutil
import subprocess
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from benchmarks.tools import (
    DEVELOPMENT_SEED,
    REPOSITORY,
    link_images,
    load_development_split,
    make_comparison,
    run_python,
)
from i2cdml import load_dataset
from i2cdml.experiments.studies import SEEDS

BASELINE_COMMIT = "31458dc"
BASELINE_DIRECTORY = REPOSITORY / "_build" / f"release-{BASELINE_COMMIT}"  # keeps Numba's cache


@dataclass(frozen=True)
class Version:
    """One version's source tree, and a temporary directory for its model and its cache."""

    source_directory: Path
    work_directory: Path

    @property
    def model_path(self):
        return self.work_directory / "model"

    def time_command(self, *arguments):
        """Return the seconds that `i2cdml ARGUMENTS` takes."""
        command, cache_directory = ("-m", "i2cdml", *arguments), self.work_directory / "cache"
        return run_python(self.source_directory, *command, cache_directory=cache_directory).seconds

    def time_fit(self, directory, method="best-sift"):
        return self.time_command("fit", directory, "--method", method, "-o", self.model_path)

    def time_update(self, directory):
        """Return the shorter of two updates of the fitted model; the first may have to compile."""
        arguments = "update", self.model_path, directory, "-o", self.work_directory / "updated"
        return min(self.time_command(*arguments) for _ in range(2))


@contextmanager
def open_versions():
    """Yield a temporary directory, and the baseline and current `Version` after a warm-up."""
    if not BASELINE_DIRECTORY.exists():
        archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as file:
            file.extractall(BASELINE_DIRECTORY)
    _, train, _ = load_development_split("scene15", train=4, test=1)
    with TemporaryDirectory() as name:
        directory, versions = Path(name), []
        warm_up_directory = link_images(train.images[:12], train.labels[:12], directory / "warm-up")
        for label, source_directory in [("baseline", BASELINE_DIRECTORY), ("current", REPOSITORY)]:
            (directory / label).mkdir()
            versions.append(Version(source_directory, work_directory=directory / label))
            versions[-1].time_fit(warm_up_directory)
        yield directory, versions


def compare_versions(quantity, values, target):
    baseline, current = values
    return make_comparison(quantity, current, target, baseline)


def measure_update(images_per_class=80):
    """Time `update` with one image, on a best-sift model of Scene-15."""
    _, train, test = load_development_split("scene15", images_per_class, test=1)
    with open_versions() as (directory, versions):
        train_directory = link_images(train.images, train.labels, directory / "train")
        new_directory = link_images(test.images[:1], test.labels[:1], directory / "new")
        fit_seconds = [version.time_fit(train_directory) for version in versions]
        update_seconds = [version.time_update(new_directory) for version in versions]
    comparisons = [
        compare_versions(f"fit on {len(train):,} images, s", fit_seconds, "1x"),
        compare_versions("update with one image, s", update_seconds, "5x"),
    ]
    return {"comparisons": comparisons}


def measure_deep_latency(images_per_class=20):
    """Time `predict` (the best of three runs) and `update` with one image, for best-deep."""
    _, train, test = load_development_split("scene15", images_per_class, test=1)
    seconds = []
    with open_versions() as (directory, versions):
        train_directory = link_images(train.images, train.labels, directory / "train")
        new_directory = link_images(test.images[:1], test.labels[:1], directory / "new")
        for version in versions:
            version.time_fit(train_directory, "best-deep")
            arguments = "predict", version.model_path, test.images[0]
            seconds.append(min(version.time_command(*arguments) for _ in range(3)))
        update_seconds = [version.time_update(new_directory) for version in versions]
    comparisons = [
        compare_versions("predict of one image, s", seconds, "2.5x; the goal is 2 s"),
        compare_versions(f"update of {len(train)} images with one, s", update_seconds, "5x"),
    ]
    return {"comparisons": comparisons}


def write_many_classes(class_count, directory):
    """Write 3 images of each class to `directory`/train, and one more image to `directory`/new.

    Caltech-101 has too few classes, so each also gives a class of other images, upside down.
    """
    dataset = load_dataset("caltech101").some_classes(class_count // 2)
    train, test = dataset.split(6, 1, seed=DEVELOPMENT_SEED)
    link_images(train.images[::2], train.labels[::2], directory / "train")
    link_images(test.images[:1], test.labels[:1], directory / "new")
    for index, (path, label) in enumerate(zip(train.images[1::2], train.labels[1::2])):
        class_directory = directory / "train" / f"{label}-rotated"
        class_directory.mkdir(exist_ok=True)
        with Image.open(path) as image:
            image.rotate(180).save(class_directory / f"{index}.jpg", quality=95)


def measure_class_scaling(class_counts=(20, 200)):
    """Time `fit` with best-sift on few and many classes of 3 images, and `update` on the many."""
    few, many = class_counts
    with open_versions() as (directory, versions):
        seconds = {}
        for count in class_counts:
            write_many_classes(count, directory / str(count))
        for count in (few, few, many):  # the first run is a warm-up, and is overwritten
            seconds[count] = [each.time_fit(directory / str(count) / "train") for each in versions]
        update_seconds = [each.time_update(directory / str(many) / "new") for each in versions]
    growth = [large / small for large, small in zip(seconds[many], seconds[few])]
    comparisons = [
        compare_versions(f"fit on {few} classes, s", seconds[few], "1x"),
        compare_versions(f"fit on {many} classes, s", seconds[many], "1x"),
        compare_versions(f"time of {many} classes over that of {few}", growth, "now at most 12"),
        compare_versions(f"update with one image at {many} classes, s", update_seconds, "10x"),
    ]
    return {"comparisons": comparisons}


def measure_evaluate(dataset="scene15"):
    """Time one development split of the paper's full method, without the cache."""
    options = "--method", "i2cdml+spm+weight", "--seed", DEVELOPMENT_SEED, "--no-cache"
    seconds = []
    with open_versions() as (_, versions):
        for version in versions:
            version.time_command("evaluate", "demo", "--train", 4, "--test", 1, *options)  # warm-up
            seconds.append(version.time_command("evaluate", dataset, *options))
    return {"comparisons": [compare_versions(f"one split of {dataset}, s", seconds, "1.5x")]}


def measure_reproduce(datasets=("corel10", "scene15", "caltech101")):
    """Estimate the time of `i2cdml reproduce` from its first split, for the current version only.

    That is an upper bound, since later splits can reuse cached work.
    """
    with TemporaryDirectory() as name:
        arguments = "reproduce", *datasets, "--splits", 1, "-o", name
        minutes = run_python(REPOSITORY, "-m", "i2cdml", *arguments).seconds / 60
    quantity = f"{len(SEEDS)} times the first split, minutes"
    return {"comparisons": [make_comparison(quantity, len(SEEDS) * minutes, "now at most 30")]}


def measure_book(arguments=()):
    """Time each version's build of its own book, in a copy without executed chapters."""
    seconds = []
    with open_versions() as (_, versions):
        for version in versions:
            copy = version.work_directory / "source"
            ignore = shutil.ignore_patterns(".*", "_build")
            shutil.copytree(version.source_directory, copy, ignore=ignore)
            seconds.append(run_python(copy, "book/build.py", *arguments).seconds)
    return {"comparisons": [compare_versions("make book, s", seconds, "1.6x on two cores")]}
