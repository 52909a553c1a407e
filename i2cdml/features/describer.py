"""The base class of feature extractors: scikit-learn transformers from images to bags."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, TransformerTags

from i2cdml._utils.parallel import map_parallel, track_progress
from i2cdml._utils.validation import Constraint, validate_params
from i2cdml.features.bag import Bag, get_pixel_centers
from i2cdml.features.image_io import ImageLike, InvalidImageError, make_image_error

DESCRIBE_BATCH_SIZE = 512


class Describer(BaseEstimator):
    """A feature extractor: a scikit-learn transformer from images to bags.

    To make your own, write `describe`. Take any parameters in `__init__`, and store them under the
    same names. `describe` runs in several threads, and must depend only on the image and on them.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from i2cdml import NBNN
    >>> class Rows(Describer):
    ...     def describe(self, image):
    ...         heights = np.linspace(0, 1, len(image))
    ...         return Bag(image, np.c_[np.full_like(heights, 0.5), heights])
    >>> model = make_pipeline(Rows(), NBNN()).fit([np.eye(4), np.ones((4, 4))], ["line", "white"])
    >>> model.predict([np.fliplr(np.eye(4))]).tolist()
    ['line']
    """

    _constraints: ClassVar[dict[str, Constraint]] = {}
    batch_size = DESCRIBE_BATCH_SIZE  # the most bags that `transform` holds in memory
    # In a loaded model, the results of `checksum` and `get_revision` when it was saved.
    expected_checksum: str | None = None
    expected_revision: str | None = None

    def describe(self, image: ImageLike) -> Bag:
        """Return the `Bag` of one path, array or PIL image."""
        raise NotImplementedError

    def patches(self, bag: Bag) -> tuple[NDArray, NDArray]:
        """Return the center (x, y) and the side of each patch, in pixels of `bag.image`.

        Only drawing needs this. By default, the patches are assumed to overlap by half.
        """
        area = np.prod(np.shape(bag.image)[:2])  # type: ignore[arg-type]
        return get_pixel_centers(bag), np.full(len(bag), 2 * np.sqrt(area / max(len(bag), 16)))

    def count(self, image: ImageLike) -> int:
        """Validate `image`, and return the number of its features."""
        return len(self.describe(image))

    def checksum(self) -> str | None:
        """Return a checksum of whatever the bags depend on besides the parameters."""
        return None

    def get_revision(self) -> str | None:
        """Return the hub commit of the network, if there is one."""
        return None

    def describe_all(self, images: list[ImageLike]) -> list[Bag | InvalidImageError]:
        """Return each image's bag or error. Override this if batches are faster."""
        return try_map_images(self.describe, images, "Describing images")

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Validate the parameters, and forget a loaded model's network. Nothing is learned."""
        validate_params(self)
        if self.expected_checksum:
            self.expected_checksum = self.expected_revision = None
        return self

    def fit_transform(self, X: Iterable[ImageLike], y: Any = None) -> list[Bag]:
        """Return a list with one `Bag` for each image in `X`."""
        return raise_image_errors(self.fit().try_transform(X))

    def transform(self, X: Iterable[ImageLike]) -> Sequence[Bag]:
        """Return one `Bag` for each image in `X`, or raise an error that names the invalid ones.

        Beyond `batch_size` images the sequence is lazy, so that a pipeline predicts any number in
        bounded memory. To read it more than once, make a `list` of it.
        """
        images = validate_images(X)
        if len(images) > self.batch_size:
            return LazyBags(self, images)
        return raise_image_errors(self.try_transform(images))

    def try_transform(self, X: Iterable[ImageLike]) -> list[Bag | InvalidImageError]:
        """Return the `Bag` of each image in `X`, or its error if the image is invalid."""
        validate_params(self)
        if self.expected_checksum and self.expected_checksum != self.checksum():
            raise ValueError(
                f"The network of {self} has changed since this model was fitted. Restore it, or "
                "fit the model again."
            )
        images = validate_images(X)
        return list(map(_attach_name, self.describe_all(images), images))

    def set_output(self, *, transform: str | None = None) -> Self:
        """Accept a pipeline's `set_output`. Bags are not tabular, so they stay in a sequence."""
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags


class LazyBags(Sequence[Bag]):
    """The bags of `images`, computed on access.

    The latest slice is kept, so that a fit does not describe its whitening sample twice.
    """

    def __init__(self, describer: Describer, images: list[ImageLike]) -> None:
        self.describer = copy(describer)
        self.images = images
        self._latest_slice: dict[int, Bag] = {}

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        indices: Any = range(len(self))[index]
        if not isinstance(index, slice):
            return self._describe([indices])[0]
        if len(indices) > self.describer.batch_size:
            return LazyBags(self.describer, self.images[index])
        bags = self._describe(indices)
        self._latest_slice = dict(zip(indices, bags))
        return bags

    def __iter__(self) -> Iterator[Bag]:
        batch_size = self.describer.batch_size
        for start in track_progress(range(0, len(self), batch_size), "Batches of images"):
            yield from self._describe(range(len(self))[start : start + batch_size])

    def _describe(self, indices: Sequence[int]) -> list[Bag]:
        bags = self._latest_slice.copy()
        missing = [index for index in indices if index not in bags]
        try:
            bags.update(zip(missing, self.describer.transform([self.images[i] for i in missing])))
        except InvalidImageError:
            map_images(self.describer.count, self.images, "Checking images")  # names all of them
            raise
        return [bags[index] for index in indices]


def try_map_images[Result](
    function: Callable[[ImageLike], Result], images: Iterable[ImageLike], label: str = ""
) -> list[Result | InvalidImageError]:
    """Return `function(image)` for each image, or the error of an invalid or oversized one."""

    def call(image: ImageLike) -> Result | InvalidImageError:
        try:
            return function(image)
        except InvalidImageError as error:
            return InvalidImageError(*error.args)  # the traceback would keep the pixels alive
        except MemoryError as error:
            return make_image_error(image, error)

    return map_parallel(call, images, label)


def map_images[Result](
    function: Callable[[ImageLike], Result], images: Iterable[ImageLike], label: str = ""
) -> list[Result]:
    """Return `function(image)` for each image, or raise an error that names the invalid ones."""
    return raise_image_errors(try_map_images(function, images, label))


def raise_image_errors(results: list) -> list:
    """Return `results`, unless some are errors: then raise one error that lists them all."""
    if messages := [str(result) for result in results if isinstance(result, InvalidImageError)]:
        heading = [f"{len(messages)} images cannot be used."] if len(messages) > 1 else []
        raise InvalidImageError("\n".join(heading + messages))
    return results


def validate_images(X: Any) -> list[ImageLike]:
    """Return a sequence, Series or one-column DataFrame of images as a list."""
    X = np.asarray(X) if hasattr(X, "columns") else X
    shape = X.shape if isinstance(X, np.ndarray) else ()
    if shape[1:] == (1,) and X.dtype.kind in "OUT":
        return X[:, 0].tolist()
    is_one_array = len(shape) == 2 or shape[2:] in ((1,), (3,), (4,))
    if is_one_array or isinstance(X, str) or not isinstance(X, Iterable):
        actual = f"an array of shape {shape}" if shape else repr(X)
        raise ValueError(f"`X` must be a list of images, got {actual}. For one, pass [image].")
    return list(X)


def _attach_name(result: Any, image: ImageLike) -> Bag | InvalidImageError:
    if isinstance(result, InvalidImageError):
        return result
    bag = result if isinstance(result, Bag) else Bag(result)
    return replace(bag, name=os.fspath(image)) if isinstance(image, str | os.PathLike) else bag
