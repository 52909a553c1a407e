"""A bounded disk cache, whose keys include the package's source, and a cache of features on it."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import batched
from numbers import Integral, Number
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2
import joblib
import PIL

from i2cdml._utils.files import get_cache_directory
from i2cdml.classifiers.memory import get_available_memory
from i2cdml.datasets import Dataset
from i2cdml.features.bag import Bag
from i2cdml.features.describer import Describer

type TimedBag = tuple[Bag, float]

MAX_ENTRIES = {"results": 1000, "features": 20_000}  # pruning a store scans all of its entries
MAX_UNPRUNED_WRITES = {"results": 1, "features": 512}  # one entry of matches can take 0.3 GB


def is_cacheable(estimator: Any) -> bool:
    """Return whether the package's source and the text of the parameters determine `estimator`."""
    params = estimator.get_params(deep=False)
    is_seeded = isinstance(params.get("random_state", 0), Integral)
    is_builtin = type(estimator).__module__.startswith("i2cdml.")
    return is_builtin and is_seeded and _is_literal(list(params.values()))


def make_estimator_key(estimator: Any) -> str:
    """Return a key that equal estimators share. It outlives the process only if `is_cacheable`."""
    params = estimator.get_params(deep=False)
    if is_cacheable(estimator):
        checksum = estimator.checksum() if isinstance(estimator, Describer) else None
        return repr((type(estimator), params, checksum))
    return repr((id(type(estimator)), params) if _is_literal([*params.values()]) else id(estimator))


@dataclass
class DiskCache:
    """One store of the disk cache. joblib writes entries atomically, so a kill corrupts none."""

    name: str
    unpruned_write_count: int = 0

    def call_many(self, keys: list, compute: Callable[[list[int]], list], enabled: bool) -> list:
        """Return a value for each of `keys`. `compute` receives the indices of the missing ones."""
        if not enabled:
            return compute(list(range(len(keys))))
        calls = [(_get_code_version(), repr(key)) for key in keys]
        is_stored = [self._function.check_call_in_cache(*call, None) for call in calls]
        missing = [index for index in range(len(keys)) if not is_stored[index]]
        computed = dict(zip(missing, compute(missing) if missing else []))

        def get_value(index: int) -> Any:  # another process may have pruned it since the check
            return computed[index] if index in computed else compute([index])[0]

        values = [self._function(*call, partial(get_value, i)) for i, call in enumerate(calls)]
        self.unpruned_write_count += len(missing)
        if self.unpruned_write_count >= MAX_UNPRUNED_WRITES[self.name]:
            self.prune()
        return values

    def prune(self) -> None:
        """Delete the least recently used entries beyond `$I2CDML_CACHE_GB` (default 4)."""
        if self.unpruned_write_count:
            byte_limit = int(float(os.environ.get("I2CDML_CACHE_GB", 4)) * 1e9)
            self._memory.reduce_size(byte_limit, MAX_ENTRIES[self.name])
            self.unpruned_write_count = 0

    @cached_property
    def _memory(self) -> joblib.Memory:
        return joblib.Memory(get_cache_directory() / self.name, verbose=0)

    @cached_property
    def _function(self) -> Any:
        return self._memory.cache(_call_function, ignore=["compute"])


@dataclass
class ExperimentCache:
    """What consecutive jobs share. The disk stores are used only if `enabled`.

    Bags stay in memory up to a quarter of what is free. Beyond that, they are read from the disk
    or computed again. `banks` holds the memory bank of the latest split.
    """

    enabled: bool
    results: DiskCache = field(default_factory=partial(DiskCache, "results"))
    features: DiskCache = field(default_factory=partial(DiskCache, "features"))
    bags: dict[tuple[str, str], TimedBag] = field(default_factory=dict)
    banks: dict[tuple, tuple] = field(default_factory=dict)
    free_bytes: int = field(default_factory=lambda: get_available_memory() // 4)

    def iterate_bags(self, data: Dataset, describer: Describer | None, seconds: dict) -> Iterator:
        """Yield each image's bag, adding the time that it once took to `seconds["describe"]`."""
        if describer is None:
            yield from data.images
            return
        describer_key = make_estimator_key(describer)
        for batch in batched(zip(data.digests, data.images), describer.batch_size, strict=False):
            keys = [(describer_key, digest) for digest, _ in batch]
            missing = {key: image for key, (_, image) in zip(keys, batch) if key not in self.bags}
            loaded = self._describe(describer, missing) if missing else {}
            for key in keys:
                bag, elapsed = loaded.get(key) or self.bags[key]
                seconds["describe"] += elapsed
                yield bag

    def _describe(self, describer: Describer, images_by_key: dict) -> dict[Any, TimedBag]:
        keys = list(images_by_key)

        def compute(indices: list[int]) -> list[TimedBag]:
            images = [images_by_key[keys[index]] for index in indices]
            start = perf_counter()
            bags = describer.transform(images)
            return [(bag, (perf_counter() - start) / len(bags)) for bag in bags]

        entries = self.features.call_many(keys, compute, self.enabled and is_cacheable(describer))
        self.free_bytes -= sum(_count_bytes(bag) for bag, _ in entries)
        if self.free_bytes >= 0:
            self.bags.update(zip(keys, entries))
        return dict(zip(keys, entries))


def describe_dataset(data: Dataset, describer: Describer, cache: bool = True) -> list[Bag]:
    """Return the bags of all images of `data`, through the disk cache if `cache` is true."""
    store = ExperimentCache(cache)
    bags = list(store.iterate_bags(data, describer, Counter()))
    store.features.prune()
    return bags


def _count_bytes(bag: Bag) -> int:
    return len(bag.photo or b"") + sum(getattr(part, "nbytes", 0) for part in vars(bag).values())


def _is_literal(value: Any) -> bool:
    """Return whether `repr(value)` is complete. That of an array or an object may not be."""
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return isinstance(value, str | Number | None)


@cache
def _get_code_version() -> tuple[str, ...]:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return digest, cv2.__version__, PIL.__version__


def _call_function(code_version: tuple, key: str, compute: Callable[[], Any]) -> Any:
    return compute()
