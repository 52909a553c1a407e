"""List the images and classes of a directory tree. `reference/directories.md` states the rules."""

import os
import re
import shlex
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from i2cdml._utils.text import format_names

READABLE_SUFFIXES = (
    ".avif .bmp .gif .heic .heif .hif .j2k .jfif .jp2 .jpe .jpeg .jpf .jpg .jpx .pgm .png .ppm "
    ".tif .tiff .webp"
)
# Listed too, so that reading them raises an error and none is skipped silently.
UNSUPPORTED_SUFFIXES = ".arw .cr2 .cr3 .dng .jxl .nef .orf .psd .raf .rw2"
IMAGE_SUFFIXES = frozenset(f"{READABLE_SUFFIXES} {UNSUPPORTED_SUFFIXES}".split())
IGNORED_NAMES = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
MAX_DEPTH = 32  # levels of subdirectories below a class directory
SPLIT_OF_WORD = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_OF_WORD |= dict.fromkeys(["val", "valid", "validation", "dev"], "validation")
BATCH_NAME = re.compile(r"(batch|fold|split)[ _-]?\d+", re.IGNORECASE)
LEVEL_ADVICE = "Pass the directory whose subdirectories are the classes"


def normalize_name(name: str) -> str:
    """Return a file name in Unicode form NFC, with undecodable bytes escaped."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def find_images(directory: Path) -> Iterator[Path]:
    """Yield the image paths in and below `directory`, sorted by name.

    Dead links are included, since they may stand for images. Nothing is opened.
    """
    return _walk(directory, ancestors=set(), visited={})


def find_classes(directory: Path) -> dict[str, list[Path]]:
    """Return the images of each class subdirectory, or raise ValueError for an invalid layout."""
    subdirectories = list_subdirectories(directory)
    if not subdirectories:
        raise ValueError(f"{directory} has no class directories. Put each class's images in one.")
    _check_not_split(directory, subdirectories)
    images = _find_class_images(directory, subdirectories)
    flat_classes = [path.name for path in images if not _get_nested_names(path, images[path])]
    classes: dict[str, list[Path]] = {}
    spellings: dict[str, str] = {}
    for path in subdirectories:
        name = normalize_name(path.name)
        if (other := spellings.setdefault(_fold_name(name), name)) != name:
            raise ValueError(
                f"{directory} holds {other!r} and {name!r}, which differ only in case or spacing. "
                "Merge the two directories, or rename one if it is another class."
            )
        _check_not_wrapper(path, images[path], flat_classes)
        classes.setdefault(name, []).extend(images[path])
    layouts = {frozenset(child.name for child in list_subdirectories(path)) for path in images}
    if len(layouts) == 1 and len(layout := layouts.pop()) > 1:
        warnings.warn(
            f"Taking {format_names(sorted(classes))} as the classes in {directory}. Each holds "
            f"{format_names(sorted(layout))}: if those are the classes, {directory} is a level "
            "too high.",
            stacklevel=2,
        )
    return classes


def check_class_directories(directory: Path, class_names: Collection[str]) -> None:
    """Raise ValueError if a subdirectory misspells or wraps one of a model's `class_names`."""
    spellings = {_fold_name(name): name for name in class_names}
    for path in list_subdirectories(directory):
        if (name := normalize_name(path.name)) in class_names:
            continue
        if expected := spellings.get(_fold_name(name)):
            raise ValueError(
                f"{directory} holds {name!r}, and the model has the class {expected!r}. Rename the "
                f"directory to {expected!r}, or to a more distinct name if it is another class."
            )
        images = list(_walk(path, _get_ancestors(directory), visited={}))
        _check_not_wrapper(path, images, class_names)


def check_regular_file(path: Path) -> None:
    """Raise ValueError for a dead link, or for a pipe or device, which could block a reader."""
    if path.is_symlink() and not path.exists():
        raise ValueError(
            f"{path} is a link to {path.readlink()}, which does not exist. "
            "Connect its drive, or remove the link."
        )
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. Pipes and devices cannot be read.")


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories, except links that lead back up. A dead link raises ValueError."""
    ancestors = _get_ancestors(directory)
    subdirectories = []
    for path in _list_entries(directory):
        if not path.exists():
            check_regular_file(path)
        elif path.is_dir() and path.resolve() not in ancestors:
            subdirectories.append(path)
    return subdirectories


def _list_entries(directory: Path) -> list[Path]:
    names = [name for name in os.listdir(directory) if name[0] != "." and name not in IGNORED_NAMES]
    return [directory / name for name in sorted(names, key=normalize_name)]


def _get_ancestors(directory: Path) -> set[Path]:
    real_path = directory.resolve()
    return {real_path, *real_path.parents}


def _walk(
    directory: Path, ancestors: set[Path], visited: dict[Path, Path], depth: int = 0
) -> Iterator[Path]:
    """Yield the images below `directory`, and map real to listed directories in `visited`."""
    real_path = directory.resolve()
    if real_path in visited or real_path in ancestors:
        return
    if depth > MAX_DEPTH:
        raise ValueError(f"{directory} is nested more than {MAX_DEPTH} directories deep.")
    visited[real_path] = directory
    ancestors = ancestors.union(real_path.parents)
    for path in _list_entries(directory):
        if path.is_dir():
            yield from _walk(path, ancestors, visited, depth + 1)
        elif path.suffix.lower() in IMAGE_SUFFIXES or not path.exists():
            yield path


def _find_class_images(root: Path, class_directories: list[Path]) -> dict[Path, list[Path]]:
    """Return the images of each class directory. None may be empty or overlap another."""
    images: dict[Path, list[Path]] = {}
    first_paths: dict[Path, Path] = {}
    for directory in class_directories:
        visited: dict[Path, Path] = {}
        images[directory] = list(_walk(directory, _get_ancestors(root), visited))
        if not images[directory]:
            raise ValueError(f"The class directory {directory} has no images.")
        for image in images[directory]:
            check_regular_file(image)
        for real_path, path in visited.items():
            if first_paths.setdefault(real_path, path) != path:
                raise ValueError(
                    f"Through a link, {first_paths[real_path]} and {path} are the same directory, "
                    "so its images would be in two classes. Remove the link."
                )
    return images


def _fold_name(name: str) -> str:
    """Return `name` in lower case, with one space between words."""
    spaced = re.sub(r"(?<=[^\W\d])[_-](?=[^\W\d])", " ", normalize_name(name).casefold())
    return " ".join(spaced.split())


def _get_nested_names(directory: Path, images: list[Path]) -> set[str]:
    """Return the names of the directories between `directory` and its `images`."""
    parents = {image.parent for image in images}
    return {name for parent in parents for name in parent.parts[len(directory.parts) :]}


def _check_not_wrapper(directory: Path, images: list[Path], class_names: Iterable[str]) -> None:
    """Refuse a class `directory` whose contents are mostly other classes, or a batch of classes."""
    nested_names = _get_nested_names(directory, images)
    if not nested_names:
        return
    other_classes = set(map(_fold_name, class_names)) - {_fold_name(directory.name)}
    wrapped = {name for name in nested_names if _fold_name(name) in other_classes}
    has_own_images = any(image.parent == directory for image in images)
    if BATCH_NAME.fullmatch(directory.name) and len(nested_names) > 1 and not has_own_images:
        wrapped = nested_names
    if len(wrapped) > has_own_images:
        raise ValueError(
            f"{directory} holds what look like classes ({format_names(sorted(wrapped))}), so "
            f"{directory.parent} is a level too high. {LEVEL_ADVICE}, or rename these "
            f"subdirectories if {directory.name} is one class."
        )


def _check_not_split(directory: Path, subdirectories: list[Path]) -> None:
    """Refuse `train` and `test` or `seg_train` and `seg_test`, but not classes like `test_tube`."""
    stems: dict[Path, str] = {}  # names without their split word
    nested: dict[str, Path] = {}  # by split, the directories that have subdirectories
    for path in subdirectories:
        words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|\w", path.name)]
        if splits := [SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD]:
            stems[path] = " ".join(word for word in words if word not in SPLIT_OF_WORD)
            if list_subdirectories(path):
                nested[splits[0]] = path
    has_equal_stems = len(set(stems.values())) < len(stems)
    if not (has_equal_stems or len(nested) > 1 or any(not stems[p] for p in nested.values())):
        return
    names = " and ".join(f"{path.name}/" for path in stems)
    message = f"{directory} holds {names}: parts of a split, not classes. {LEVEL_ADVICE}."
    if "train" in nested:
        message += f"\nTo train: i2cdml fit {_quote_split(nested['train'])} -o MODEL"
    if held_out := nested.get("test") or nested.get("validation"):
        message += f"\nTo test:  i2cdml score MODEL {_quote_split(held_out)}"
    raise ValueError(message)


def _quote_split(directory: Path) -> str:
    """Quote a split's directory for a shell. Unpacking often doubles it, as in `train/train`."""
    doubled = directory / directory.name
    return shlex.quote(str(doubled if doubled.is_dir() else directory))
