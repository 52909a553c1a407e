"""The entry point and the arguments of the command line. `--help` imports no numerical library."""

import argparse
import atexit
import gc
import glob
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from i2cdml._utils.text import escape_control_characters
from i2cdml.cli.output import log_error, log_warning, print_result
from i2cdml.methods import DETECTORS, METHODS, get_default_method

EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # 128 plus the number of the signal
COMMANDS = {
    "evaluate": "Estimate the accuracy of one method, or compare several.",
    "fit": "Train a model on a directory of class directories, or of normal images.",
    "inspect": "List a model's classes, parameters, near-duplicates and likely label errors.",
    "predict": "Classify images, and write CSV, JSON or an HTML report.",
    "score": "Test a model on a directory of class directories.",
    "explain": "Draw the evidence for the prediction on one image.",
    "update": "Add new images, or new classes, to a model.",
    "reproduce": "Run the book's experiments that have no record yet.",
}


class Parser(argparse.ArgumentParser):
    """Escapes the arguments that an error quotes, which may be file names."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


def positive_integer(text: str) -> int:  # argparse quotes this name in its error message
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as tradeoff=0.3, got {text!r}")
    return name.strip().replace("-", "_"), value.strip()


def expand_wildcard(text: str) -> list[Path]:
    """Expand `~` and wildcards, which some shells do not. An existing name is taken literally."""
    pattern = os.path.expanduser(text)
    matches = [] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))
    return [Path(match) for match in matches or [pattern]]


def parse_path(text: str) -> Path:
    """Return the one path that `text` matches."""
    if len(paths := expand_wildcard(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} matches {len(paths)} paths, expected 1")
    return paths[0]


def parse_dataset(text: str) -> Path | str:
    """Return an existing directory, even one with a built-in dataset's name, or else `text`."""
    return path if (path := parse_path(text)).is_dir() else text


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    description = "Classify images by their learned distance to each class."
    parser = Parser("i2cdml", description=description, suggest_on_error=True)
    parser.add_argument("--version", action="version", version=f"i2cdml {version('i2cdml')}")
    parser.set_defaults(json=False, output=None)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }

    def add(commands: str, flags: str, help: str, **options: object) -> None:
        for command in commands.split():
            parsers[command].add_argument(*flags.split(), help=help, **options)  # type: ignore[arg-type]

    def add_count(commands: str, flag: str, help: str, default: int | None = None) -> None:
        add(commands, flag, help, type=positive_integer, default=default, metavar="N")

    def add_output(commands: str, help: str, **options: object) -> None:
        add(commands, "-o --output", help, type=lambda text: Path(text).expanduser(), **options)

    datasets = "demo (synthetic), scene15, sports8, corel10, caltech101, tiles"
    methods = f"{', '.join(METHODS | DETECTORS)} (default for a directory: {get_default_method()})"
    add("evaluate", "dataset", f"a directory, or {datasets}", type=parse_dataset)
    add("inspect predict score explain update", "model", "a model file", type=parse_path)
    add("fit update score", "directory", "one subdirectory for each class", type=parse_path)
    add("predict", "images", "files, directories or wildcards", nargs="+", type=expand_wildcard)
    add("explain", "image", "the image to explain", type=parse_path)
    add("reproduce", "datasets", "default: those of the study", nargs="*", metavar="DATASET")
    add_output("fit update", "the model file to write", required=True)
    add_output("predict", "a file to write; its suffix selects .csv, .json or .html")
    add_output("score", "draw the confusion matrix: .png, .pdf, .svg or .jpg")
    add_output("explain", "the figure: .png, .pdf, .svg or .jpg", required=True)
    add_output("reproduce", "default: data/results", default="data/results")
    add("evaluate fit", "--method", methods, metavar="NAME")
    add_count("evaluate", "--folds", "cross-validate (default for a directory: 5 folds)")
    add_count("evaluate", "--train", "split instead, with N training images per class")
    add_count("evaluate", "--test", "split instead, with N test images per class")
    add_count("evaluate", "--ways", "run few-shot episodes of N classes, with --train shots")
    add_count("evaluate", "--splits", "repeats (default: 1), or episodes (default: 100)")
    add("evaluate", "--seed", "repeat k uses the seed SEED + k (default: 0)", type=int, default=0)
    add("fit", "--calibrate", "one-class: labelled images for the threshold", type=parse_path)
    add_count("predict", "--top", "classes to list (default: 3)", default=3)
    add("predict", "--maps", "one-class: a directory for heatmaps and masks", type=parse_path)
    add("explain", "--against", "default: the runner-up", metavar="CLASS")
    add("reproduce", "--study", "run one of the side studies instead, such as beyond or defects")
    add_count("reproduce", "--splits", "run only the first N splits")
    add("reproduce", "--lists", "default: data/splits", type=Path, default="data/splits")
    add("evaluate fit", "--grids", "such as 1,2,4 (default: the method's)")
    add("evaluate fit", "--max-side", "downscale images for the paper's SIFT", metavar="PIXELS")
    add("evaluate fit", "--network", "deep methods: a Hugging Face name, or a directory")
    add("evaluate fit", "--exact", "never search approximately", action="store_const", const="true")
    add("evaluate fit", "--set", "NAME=VALUE", type=parse_assignment, action="append", default=[])
    add("evaluate inspect predict score", "--json", "print JSON", action="store_true")
    add("evaluate reproduce", "--no-cache", "skip the cache", dest="cache", action="store_false")
    add("evaluate reproduce", "--scheduler", "run the jobs on a Dask cluster", metavar="ADDRESS")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Errors go to standard error."""
    try:
        arguments = make_parser().parse_args(argv)
        if argv is None:
            _import_commands()
        return _run_command(arguments)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except MemoryError as error:
        log_error(f"Out of memory. {str(error) or 'Use fewer images, or free some memory.'}")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        log_error(*str(error).split("\n"))
    return 1


def _import_commands() -> None:
    """Import the commands quickly, by means that only the owner of the process may use."""
    # Libraries report Ctrl-C during an import as a broken installation, so exit at once.
    handler = signal.getsignal(signal.SIGINT)
    if handler is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(EXIT_INTERRUPTED))
    # Modules are never garbage, so skip collection now and at exit. torch would report leaks.
    gc.disable()
    atexit.register(lambda: None if "torch" in sys.modules else gc.freeze())
    # scikit-learn imports pandas if it can, which is much of the latency of one prediction.
    if "pandas" not in sys.modules:
        sys.modules["pandas"] = None  # type: ignore[assignment]
        import_module("sklearn.pipeline")
        del sys.modules["pandas"]
    import_module("i2cdml.cli.commands")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, handler)


def _run_command(arguments: argparse.Namespace) -> int:
    from i2cdml._utils.parallel import show_progress
    from i2cdml.cli import commands

    if isinstance(sys.stdout, io.TextIOWrapper):  # so that any file name can be printed
        sys.stdout.reconfigure(encoding="utf-8")
    with show_progress.set(True), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log_warning(str(message))
        result = getattr(commands, f"run_{arguments.command}")(arguments)
        print_result(result, arguments.json, arguments.output)
    return 1 if result.errors else 0
