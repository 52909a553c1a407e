"""The memory bank: everything that a model keeps of its training images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.multiclass import unique_labels

from i2cdml._utils.parallel import map_parallel
from i2cdml._utils.validation import check_indices, check_shape
from i2cdml.features.bag import Bag
from i2cdml.features.feature_set import BagLike, FeatureSet, check_bags, iterate_batches
from i2cdml.features.image_record import ImageRecord

NORMAL_LABEL = "normal"  # of images that are added without labels
MAX_PENDING_BATCHES = 8  # the allocator does not return the memory of many small arrays

_make_empty_indices = partial(np.empty, 0, np.intp)


@dataclass(frozen=True)
class ViewEncoder:
    """Maps bags to one `FeatureSet` per view. This base class is the paper's: the identity."""

    @property
    def min_row_count(self) -> int:
        """The number of features per view below which `fit` must be repeated as images arrive."""
        return 0

    def fit(self, bags: Sequence[BagLike], earlier_bags: Sequence[Bag]) -> Self:
        """Return an encoder that is fitted to `earlier_bags` and `bags`."""
        return self

    def transform(self, bags: Sequence[Bag]) -> list[FeatureSet]:
        """Return the searchable features of `bags`, view by view."""
        return [FeatureSet.stack(bags)]

    def extract_global(self, bags: Sequence[Bag]) -> NDArray:
        """Return G descriptors of each whole image, shape (N, G, d). G may be 0."""
        return np.empty((len(bags), 0, 0))

    def get_feature_indices(self, bag: Bag) -> list[NDArray]:
        """Return, for each view, the indices of the features of `bag` that it holds."""
        return [np.arange(len(bag))]


@dataclass(frozen=True)
class ChangeSet:
    """The effect of `MemoryBank.add`. `moved` holds (name, old label, new labels) per image."""

    added: int = 0
    skipped: int = 0
    moved: list[tuple[str, Any, list]] = field(default_factory=list)
    new_classes: list = field(default_factory=list)
    removed_classes: list = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """The features and metadata of N training images in C classes. It is immutable.

    Attributes
    ----------
    encoder : ViewEncoder
    views : list of FeatureSet
    global_descriptors : array of shape (N, G, d)
    embeddings : two arrays of shape (N, views, any)
        Statistics of each whole image: the mean and standard deviation of each view's raw
        descriptors, and the standard deviation of its encoded ones.
    classes : array of shape (C,)
    labels : array of shape (N,)
        Indices into `classes`.
    group_ids : array of shape (N,)
        An image never matches its own group. In the paper's methods, each image is one group.
    duplicate_ids : array of shape (N,), or None if duplicates were not searched for
        An ID that near-duplicates share, across classes too.
    image_records : list of ImageRecord
    raw_bags : list of Bag
        The unencoded bags, kept only while they have fewer than `encoder.min_row_count` features.
    """

    encoder: ViewEncoder = ViewEncoder()
    views: list[FeatureSet] = field(default_factory=list)
    global_descriptors: NDArray = field(default_factory=_make_empty_indices)
    embeddings: list[NDArray] = field(default_factory=list)
    classes: NDArray = field(default_factory=_make_empty_indices)
    labels: NDArray = field(default_factory=_make_empty_indices)
    group_ids: NDArray = field(default_factory=_make_empty_indices)
    duplicate_ids: NDArray | None = None
    image_records: list[ImageRecord] = field(default_factory=list)
    raw_bags: list[Bag] = field(default_factory=list)

    @classmethod
    def from_features(cls, features: FeatureSet, labels: Any, group_ids: Any = None) -> Self:
        """Return a bank of one view, where `labels` are class indices from 0."""
        return cls(
            views=[features],
            global_descriptors=np.empty((len(features), 0, 0)),
            classes=np.arange(np.max(labels) + 1),
            labels=np.asarray(labels),
            group_ids=np.arange(len(features)) if group_ids is None else np.asarray(group_ids),
            image_records=[ImageRecord()] * len(features),
        )

    def add(self, bags: Sequence[BagLike], y: Any = None) -> tuple[MemoryBank, ChangeSet]:
        """Return a bank that also holds `bags` with the labels `y`, and what has changed.

        An image that its class already has is skipped: it would add no neighbor, and would match
        itself. A stored image that arrives under other labels only is moved to those classes.
        """
        new_y = np.full(len(bags), NORMAL_LABEL) if y is None else np.asarray(y)
        if len(bags) != len(new_y) or not len(bags):
            raise ValueError(
                f"Expected 1 or more images with one label each, got {len(bags)} images and "
                f"{len(new_y)} labels."
            )
        unique_labels(*filter(len, [self.classes, new_y]))  # refuses continuous or mixed labels
        all_y = np.concatenate([self.y, new_y]) if len(self) else new_y
        merged = self._append(bags, [None] * len(bags) if y is None else new_y)
        classes = unique_labels(all_y)
        merged = replace(merged, classes=classes, labels=np.searchsorted(classes, all_y))

        kept, changes = _deduplicate_images(merged, stored_count=len(self))
        bank = merged.take(kept)
        before, after = set(self.classes.tolist()), set(bank.classes.tolist())
        changes = replace(changes, new_classes=sorted(after - before))
        return bank, replace(changes, removed_classes=sorted(before - after))

    def take(self, images: NDArray) -> MemoryBank:
        """Return a bank of the images with the ascending indices `images`, and of their classes."""
        present, labels = np.unique(self.labels[images], return_inverse=True)
        return replace(
            self,
            views=[view.take(images) for view in self.views],
            global_descriptors=self.global_descriptors[images],
            embeddings=[embedding[images] for embedding in self.embeddings],
            classes=self.classes[present],
            labels=labels,
            group_ids=self.group_ids[images],
            duplicate_ids=None if self.duplicate_ids is None else self.duplicate_ids[images],
            image_records=[self.image_records[image] for image in images],
            raw_bags=[self.raw_bags[image] for image in images] if self.raw_bags else [],
        )

    def encode(self, bags: Sequence[Bag]) -> MemoryBank:
        """Return the features of `bags` under this bank's encoder, as a bank without metadata."""
        views = self.encoder.transform(bags)

        def embed_image(bag: Bag) -> list[NDArray]:
            parts = [bag.descriptors[rows] for rows in self.encoder.get_feature_indices(bag)]
            return [np.concatenate(_compute_moments(part)) for part in parts]

        return MemoryBank(
            encoder=self.encoder,
            views=views,
            global_descriptors=self.encoder.extract_global(bags),
            embeddings=[np.array(map_parallel(embed_image, bags)), compute_view_stds(views)],
        )

    def _append(self, bags: Sequence[BagLike], labels: Any) -> MemoryBank:
        """Encode `bags` in batches, and return a bank of all the images, without their labels."""
        is_provisional = bool(self.raw_bags) or not len(self)
        if is_provisional:
            fitted = MemoryBank(self.encoder.fit(bags, self.raw_bags))
            parts = [fitted.encode(self.raw_bags)] if self.raw_bags else []
        else:
            fitted, parts = self, [replace(self, views=list(self.views))]
        records, label_iterator = list(self.image_records), iter(labels)
        for batch in iterate_batches(bags, class_count=1):
            parts.append(fitted.encode(batch))
            records += map(ImageRecord.from_bag, batch, label_iterator)
            if len(parts) == MAX_PENDING_BATCHES:
                parts = [_concatenate_features(parts)]
        merged, raw_bags = _concatenate_features(parts), []
        row_count = min(len(view.descriptors) for view in merged.views)
        if is_provisional and row_count < fitted.encoder.min_row_count:
            raw_bags += self.raw_bags
            for bag in check_bags(bags):
                raw_bags.append(Bag(bag.descriptors, bag.positions, views=bag.views))
        new_group_ids = self.group_ids.max(initial=-1) + 1 + np.arange(len(bags))
        group_ids = np.concatenate([self.group_ids, new_group_ids])
        return replace(merged, group_ids=group_ids, image_records=records, raw_bags=raw_bags)

    def __len__(self) -> int:
        return len(self.image_records)

    @property
    def y(self) -> NDArray:
        """Each image's label, shape (N,)."""
        return self.classes[self.labels]

    @property
    def names(self) -> list[str]:
        """Each image's file name, or its index if it has none."""
        records = enumerate(self.image_records)
        return [record.name or f"training image {index}" for index, record in records]

    @cached_property
    def class_sizes(self) -> NDArray:
        """The number of groups in each class, shape (C,)."""
        return np.bincount(np.unique([self.labels, self.group_ids], axis=1)[0])

    @cached_property
    def positive_mask(self) -> NDArray[np.bool_]:
        """Whether each image belongs to each class, shape (N, C)."""
        return self.labels[:, None] == np.arange(len(self.classes))

    @property
    def has_positive(self) -> NDArray[np.bool_]:
        """Whether each image's class has another group for it to match, shape (N,)."""
        return self.class_sizes[self.labels] > 1

    def compute_mean_positive(self, distances: NDArray) -> float:
        """Return the mean of the `distances` (N, C) to the true class, or another nonzero scale."""
        positive = distances[self.positive_mask][self.has_positive]
        return float(positive.sum() / max(len(positive), 1) or distances.mean() or 1)

    def get_bag(self, features: FeatureSet, image: int) -> Bag:
        """Return `features[image]` with the thumbnail and the name of that training image."""
        record = self.image_records[image]
        return replace(
            features[image], image=record.decode_gray(), photo=record.thumbnail, name=record.name
        )

    def check_state(self) -> None:
        """Raise `ValueError` if loaded arrays are inconsistent."""
        for name in ("labels", "group_ids", "duplicate_ids"):
            check_shape(name, getattr(self, name), (len(self),))
        for view in self.views:
            check_shape("starts", view.starts, (len(self) + 1,))
        check_indices("labels", self.labels, len(self.classes))
        check_indices("group_ids", self.group_ids, 2**31)
        check_shape("classes", self.classes, np.unique(self.labels).shape)


def compute_balanced_weights(labels: NDArray, mask: NDArray | None = None) -> NDArray:
    """Return sample weights that give the classes equal totals: mean 1 within `mask`, else 0."""
    mask = np.ones(len(labels), bool) if mask is None else mask
    weights = mask / np.maximum(np.bincount(labels, mask), 1)[labels]
    return weights / weights[mask].mean() if mask.any() else weights


def compute_view_stds(views: list[FeatureSet]) -> NDArray:
    """Return the standard deviation of each image's descriptors, shape (N, views, d)."""

    def compute_stds(image: int) -> list[NDArray]:
        return [_compute_moments(view[image].descriptors)[1] for view in views]

    return np.array(map_parallel(compute_stds, range(len(views[0]))))


def _compute_moments(rows: NDArray) -> tuple[NDArray, NDArray]:
    values: NDArray = rows.astype(np.float32 if rows.itemsize == 1 else np.float64)
    mean = values.mean(axis=0)
    values -= mean
    return mean, np.sqrt(np.einsum("jk,jk->k", values, values) / len(values))


def _concatenate_features(parts: list[MemoryBank]) -> MemoryBank:
    """Concatenate the features of `parts`. It empties their `views`, to need the memory once."""
    views, embeddings = [], []
    while parts[0].views:
        views.append(FeatureSet.concatenate([part.views.pop(0) for part in parts]))
    for arrays in zip(*(part.embeddings for part in parts)):
        width = arrays[0].shape[2]  # 0 where an older model format lacks this embedding
        embeddings.append(np.concatenate([array[..., :width] for array in arrays]))
    global_descriptors = np.concatenate([part.global_descriptors for part in parts])
    return MemoryBank(parts[0].encoder, views, global_descriptors, embeddings)


def identify_images(records: Sequence[ImageRecord]) -> list[int]:
    """Return, for each record, the index of the first record of the same image."""
    first_by_key: dict[Any, int] = {}
    image_ids = []
    for index, record in enumerate(records):
        keys: list = [record.descriptor_hash, record.thumbnail]
        lookup_keys = keys[:1]
        if record.content_hash:  # it also finds a stored record that has no content hash
            keys, lookup_keys = [record.content_hash], [record.content_hash, *keys]
        image_id = next((first_by_key[key] for key in lookup_keys if key in first_by_key), index)
        image_ids.append(image_id)
        for key in filter(None, keys):
            first_by_key.setdefault(key, image_id)
    return image_ids


def _deduplicate_images(bank: MemoryBank, stored_count: int) -> tuple[NDArray, ChangeSet]:
    """Return the indices to keep, where the first `stored_count` images were in the bank before."""
    keys = list(zip(identify_images(bank.image_records), bank.y.tolist()))
    stored_keys, names = set(keys[:stored_count]), bank.names
    new_labels: dict[int, set] = defaultdict(set)
    first_indices: dict[tuple, int] = {}
    for index, (image_id, label) in enumerate(keys[stored_count:], stored_count):
        new_labels[image_id].add(label)
        if (image_id, label) not in stored_keys:
            # One call may pass several bags of an image, as augmentation does.
            descriptor_hash = bank.image_records[index].descriptor_hash
            first_indices.setdefault((image_id, label, descriptor_hash), index)

    kept, moved = [], []
    for index, (image_id, label) in enumerate(keys[:stored_count]):
        if label in new_labels.get(image_id, {label}):
            kept.append(index)
        else:
            moved.append((names[index], label, sorted(new_labels[image_id])))
    changes = ChangeSet(
        added=sum(image_id >= stored_count for image_id, *_ in first_indices),
        skipped=len(keys) - stored_count - len(first_indices),
        moved=moved,
    )
    return np.array([*kept, *first_indices.values()]), changes
