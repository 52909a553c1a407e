"""The cache directory, atomic file writes and file locks."""

import csv
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from platformdirs import user_cache_path

from i2cdml._utils.text import escape_formula


def get_cache_directory() -> Path:
    """Return the directory of downloads and cached results: `$I2CDML_CACHE`, or the user's."""
    return Path(os.environ.get("I2CDML_CACHE") or user_cache_path("i2cdml"))


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` only if the block succeeds.

    An unwritable `path` fails at once, so open it before any long computation. The file is
    anonymous until the block ends, so a killed process leaves nothing behind.
    """
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise OSError(f"Cannot write {path}: it is a directory, a device or a read-only file.")
    with _open_anonymous_file(path) as content:
        yield content
        content.seek(0)
        with lock_file(path):
            staging = get_hidden_sibling(path, ".part")
            staging.unlink(missing_ok=True)
            try:
                with staging.open("xb") as file:
                    if path.exists():
                        shutil.copymode(path, staging)
                    shutil.copyfileobj(content, file)
                    file.flush()
                    os.fsync(file.fileno())
                staging.replace(path.resolve())
            finally:
                staging.unlink(missing_ok=True)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold a reentrant lock on `path`, against other threads and processes."""
    from filelock import FileLock

    _open_anonymous_file(path).close()  # FileLock would create a missing directory.
    with FileLock(get_hidden_sibling(path, ".lock"), is_singleton=True) as lock:
        try:
            yield
        finally:
            # A waiting process recreates the deleted file. On Windows, FileLock deletes it.
            if lock.lock_counter == 1:
                with suppress(OSError):
                    os.unlink(lock.lock_file)


def get_hidden_sibling(path: Path, suffix: str) -> Path:
    """Return a hidden path beside `path`. It is deterministic, so a rerun replaces a stale one."""
    target = path.resolve()
    digest = hashlib.sha256(os.fsencode(target.name.casefold())).hexdigest()
    return target.with_name(f".i2cdml-{digest[:16]}{suffix}")


def _open_anonymous_file(path: Path) -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(dir=path.resolve().parent)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}.") from error


def write_csv(rows: list[dict[str, Any]], path: Path) -> None:
    """Write `rows` to `path` atomically, as UTF-8 with formulas escaped."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0] if rows else ()), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: escape_formula(row[name]) for name in row} for row in rows)
    with open_atomic(path) as file:
        file.write(buffer.getvalue().encode(errors="backslashreplace"))
