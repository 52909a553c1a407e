"""Refuse, before it starts, a fit that needs more memory than this process may use."""

from pathlib import Path

import psutil

from i2cdml.learning.learner import LearningParams
from i2cdml.learning.objective import get_cache_capacity

METRIC_COPY_COUNT = 20  # the solver's working arrays, and each fold's checkpoints
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, for cgroups v2 and v1: the files of limit and usage, and the prefix of totals.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def estimate_memory(
    image_count: int,
    feature_count: int,
    class_count: int,
    grid_count: int,
    params: LearningParams,
    width: int = 128,
    itemsize: int = 1,
) -> int:
    """Estimate the peak bytes of a fit on `feature_count` descriptors of `width` columns."""
    total = feature_count * (width * itemsize + 48) * (2 + grid_count)  # bags and indexes
    if params.learns:
        cost_size = 4 if itemsize == 1 else 8
        total += feature_count * class_count * (4 * grid_count + cost_size)  # matches and costs
        total += image_count * class_count * 8 * 40  # arrays with one value per triplet
    if params.metric != "euclidean":
        is_diagonal = params.metric == "diagonal"
        packed_size = width if is_diagonal else width * (width + 1) // 2
        metric_size = width if is_diagonal else width**2
        shortlist_size = params.get_shortlist_size(class_count)
        total += 4 * packed_size * get_cache_capacity(image_count, shortlist_size, packed_size)
        total += 8 * metric_size * class_count * (METRIC_COPY_COUNT + grid_count)
    return total


def check_memory(required_bytes: int) -> None:
    """Raise `MemoryError` if fewer than `required_bytes` are available."""
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise MemoryError(
            f"Training needs about {required_bytes / 1e9:.1f} GB of memory, and "
            f"{available_bytes / 1e9:.1f} GB is available. Use fewer images, a larger step, fewer "
            "grids, diagonal metrics, or NBNN."
        )


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, under any container's cgroups."""
    available = psutil.virtual_memory().available
    for line in _read_text(CGROUP_MEMBERSHIP).splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = CGROUP_FILES[controller]
        for cgroup in [Path(name.lstrip("/")), *Path(name.lstrip("/")).parents]:
            directory = CGROUP_ROOT / controller / cgroup
            limit, usage = _read_text(directory / limit_file), _read_text(directory / usage_file)
            if limit.isdecimal() and usage.isdecimal():
                # The page cache counts as used, but the kernel reclaims it.
                stats = dict(map(str.split, _read_text(directory / "memory.stat").splitlines()))
                cached = sum(int(stats.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                available = min(available, int(limit) - int(usage) + cached)
    return max(available, 0)


def _read_text(path: Path) -> str:
    """Return a file's text, or "" on a system that lacks the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
