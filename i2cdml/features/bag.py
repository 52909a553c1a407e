"""A bag of local features: the representation of one image."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

GLOBAL_VIEW = -1  # the view ID of descriptors of the whole image


@dataclass(frozen=True, eq=False)
class Bag:
    """The local features of one image. Only `descriptors` is required.

    Attributes
    ----------
    descriptors : array of shape (m, d)
    positions : array of shape (m, 2), or None
        Each patch's center (x, y) as fractions of the image's width and height. Grids need them.
    image : uint8 array of shape (h, w), or None
        The described image, in grayscale.
    views : array of shape (m,), or None
        For `MultiView`: each feature's view ID, from 0. Only features of one view are compared.
        The ID -1 marks global descriptors, which summarize the whole image.
    photo : bytes or None
        The same image in color, as a JPEG file. Models keep it, or else `image`, to explain their
        predictions and to find near-duplicates.
    name : str or None
        The path of the image file.
    content_hash : str or None
        A hash of the image's pixels, by which a model recognizes an image that it already has.
        Without it, the descriptors identify the image.
    """

    descriptors: NDArray
    positions: NDArray | None = None
    image: NDArray | None = None
    views: NDArray | None = None
    photo: bytes | None = None
    name: str | None = None
    content_hash: str | None = None

    def __len__(self) -> int:
        return len(self.descriptors)


def make_point_grid(xs: NDArray, ys: NDArray) -> NDArray[np.float32]:
    """Return every pair (x, y), row by row."""
    return np.stack(np.meshgrid(xs, ys), axis=2, dtype=np.float32).reshape(-1, 2)


def get_view_ids(bag: Bag) -> NDArray:
    """Return each feature's view ID, shape (m,). A bag without `views` has only the view 0."""
    if bag.views is None:
        return np.zeros(len(bag), np.int8)
    if np.shape(bag.views) != (len(bag),):
        raise ValueError(f"`views` must have shape ({len(bag)},), got {np.shape(bag.views)}.")
    return np.asarray(bag.views)


def get_global_descriptors(bag: Bag) -> NDArray:
    """Return the G descriptors of the whole image, shape (G, d). G may be 0."""
    return bag.descriptors[get_view_ids(bag) == GLOBAL_VIEW]


def get_pixel_centers(bag: Bag) -> NDArray:
    """Return each position as (x, y) in the `imshow` coordinates of `bag.image`, shape (m, 2)."""
    if bag.image is None or bag.positions is None:
        raise ValueError("Drawing needs bags with `image` and `positions`, as from DenseSIFT.")
    return bag.positions * bag.image.shape[1::-1] - 0.5
