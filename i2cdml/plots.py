"""Heatmaps, patches and figures that the explanations, defect maps and chapters share."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from scipy.sparse import coo_array
from sklearn.metrics import ConfusionMatrixDisplay

from i2cdml._utils.text import escape_control_characters
from i2cdml.features.bag import Bag
from i2cdml.features.describer import Describer
from i2cdml.features.feature_set import FeatureSet
from i2cdml.features.image_record import ImageRecord
from i2cdml.features.memory_bank import MemoryBank
from i2cdml.features.sift import DenseSIFT

# Okabe and Ito's color-blind-safe palette, with a red for their vermilion, which looks orange.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2 #E69F00 #009E73 #C4161C #CC79A7 #56B4E9".split()  # noqa: SIM905
DIVERGING = LinearSegmentedColormap.from_list("diverging", [RED, "white", BLUE])
SIFT = DenseSIFT()
TEXT_STYLE: dict[str, Any] = {"size": 10, "parse_math": False}  # legible at phone width
MAX_CAPTION_LENGTH = 18  # characters in one of three columns


class Patch(NamedTuple):
    """One cell of an explanation figure: the feature at index `feature` of `bag`."""

    bag: Bag
    feature: int
    color: str
    caption: str


def locate_feature(bank: MemoryBank, features: FeatureSet, row: int) -> tuple[Bag, int]:
    """Return the training bag that contains `row` of `features`, and the index within that bag."""
    image = features.image_ids[row]
    return bank.get_bag(features, image), row - features.starts[image]


def truncate_text(text: Any, max_length: int = MAX_CAPTION_LENGTH) -> str:
    """Escape control characters, and elide the middle, since names tend to differ at the end."""
    text = escape_control_characters(str(text))
    start = max_length // 3
    return text if len(text) <= max_length else f"{text[:start]}…{text[start + 1 - max_length :]}"


def has_patches(bag: Bag) -> bool:
    """Return whether `bag` has the image and the positions that drawing requires."""
    return bag.image is not None and bag.positions is not None


def get_pixels(bag: Bag) -> Any:
    """Return the image of `bag`, in color if available, at the size that its patches refer to."""
    if bag.photo is None or bag.image is None:
        return bag.image
    pixels = ImageRecord(thumbnail=bag.photo).decode()
    return cv2.resize(np.ascontiguousarray(pixels), bag.image.shape[1::-1])


def compute_heatmap(
    values: NDArray, centers: NDArray, sizes: NDArray, image_shape: Any, output_shape: Any = None
) -> NDArray:
    """Interpolate the `values` of patches by a Gaussian-weighted mean, one patch size at a time.

    `centers` (m, 2) and `sizes` (m,) are in pixels of an image of `image_shape`. The result
    covers that image with `output_shape` samples, by default one per pixel.
    """
    heatmap = np.zeros((output_shape or image_shape)[:2])
    for size in np.unique(sizes):
        mask = sizes == size
        kernels, cells = [], []  # on the patches' distinct rows and columns, to bound memory
        for sample_count, side, coordinates in zip(heatmap.shape, image_shape, centers.T[::-1]):
            lines, indices = np.unique(coordinates[mask], return_inverse=True)
            samples = (np.arange(sample_count) + 0.5) * side / sample_count - 0.5
            kernels.append(np.exp(-3 * ((samples[:, None] - lines) / size) ** 2))
            cells.append(indices)
        y, x = kernels
        sums, counts = (coo_array((z, cells)) for z in (values[mask], np.ones(mask.sum())))
        heatmap += mask.mean() * (y @ sums @ x.T) / (y @ counts @ x.T + 1e-12)
    return heatmap


def select_peaks(values: NDArray, centers: Any, sizes: Any, count: int) -> list[int]:
    """Return up to `count` patches by non-maximum suppression of `values`, never one of -inf.

    If `centers` is None, no patch suppresses another.
    """
    remaining = np.array(values, float)
    peaks: list[int] = []
    while len(peaks) < count and remaining.max() > -np.inf:
        peak = int(remaining.argmax())
        peaks.append(peak)
        remaining[peak] = -np.inf
        if centers is not None:
            radius = min(1.1 * sizes[peak], centers.max() / 4)
            remaining[np.abs(centers - centers[peak]).max(axis=1) <= radius] = -np.inf
    return peaks


def draw_image(ax: Axes, pixels: Any, title: str = "") -> None:
    """Draw an array or the image of a `Bag`, without ticks. `title` is literal text."""
    pixels = get_pixels(pixels) if isinstance(pixels, Bag) else pixels
    ax.imshow(pixels, cmap="gray", interpolation="antialiased")
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(visible=True, color="0.8", linewidth=0.6)
    ax.set_title(title, parse_math=False, fontsize="medium")


def draw_box(ax: Axes, bag: Bag, feature: int, color: str, describer: Describer = SIFT) -> None:
    """Outline the patch of one feature on the image that `ax` shows."""
    center, size = (array[feature] for array in describer.patches(bag))
    for edge, width in [("white", 3.5), (color, 2)]:
        ax.add_patch(Rectangle(center - size / 2, size, size, fill=False, ec=edge, linewidth=width))


def draw_patch(
    ax: Axes, bag: Bag, feature: int, color: str, title: str = "", describer: Describer = SIFT
) -> None:
    """Draw the patch of one feature, with 16 pixels of context on each side."""
    draw_image(ax, bag, title)
    draw_box(ax, bag, feature, color, describer)
    center, size = (array[feature] for array in describer.patches(bag))
    sides = ax.images[-1].get_size()[::-1]
    radius = min(size + 32, *sides) / 2
    x, y = np.clip(center + 0.5, radius, np.subtract(sides, radius)) - 0.5
    ax.set(xlim=(x - radius, x + radius), ylim=(y + radius, y - radius))


def draw_heatmap(ax: Axes, heatmap: NDArray, limit: Any = None, signed: bool = True) -> AxesImage:
    """Overlay `heatmap` on `ax`, saturated at `limit` (default: the 97th percentile)."""
    limit = limit or np.quantile(np.abs(heatmap), 0.97) or 1
    minimum = -limit if signed else 0
    opacity = 0.75 * np.abs(heatmap.clip(minimum, limit) / limit) ** 0.7
    return ax.imshow(
        heatmap, DIVERGING if signed else "Reds", vmin=minimum, vmax=limit, alpha=opacity
    )


def draw_confusion_matrix(counts: NDArray, names: list[str]) -> Figure:
    """Draw `counts`, shape (C, C), whose rows are true classes and columns predicted ones."""
    side = max(4.6, 2 + 0.28 * len(names))
    figure = Figure(figsize=(side, side), layout="constrained")
    labels = [truncate_text(name, 20) for name in names]
    display = ConfusionMatrixDisplay(counts, display_labels=labels)
    display.plot(ax=figure.subplots(), cmap="Blues", xticks_rotation=90, colorbar=False)
    for label in display.ax_.get_xticklabels() + display.ax_.get_yticklabels():
        label.set_parse_math(False)
    return figure


def draw_explanation(
    title: str,
    describer: Describer,
    bag: Bag,
    heatmap: NDArray | None,
    rows: list[list[Patch]],
    column_titles: list[str],
    scale_labels: dict[float, str],
    limit: float | None = None,
    signed: bool = True,
    footnote: str = "",
) -> Figure:
    """Draw `bag` beside its `heatmap`, above `rows` that each hold a patch and its matches.

    `scale_labels` are the ticks of the color bar. Without a heatmap, the top subfigure is empty.
    """
    heights = [2.9, 0.4 + 1.5 * len(rows)]
    figure = Figure(figsize=(5, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(title, fontsize=13, parse_math=False)
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
    top.supxlabel(footnote, **TEXT_STYLE)
    if heatmap is not None:
        left, right = top.subplots(1, 2)
        draw_image(left, bag, "Top patches")
        draw_image(right, bag.image, "Heatmap")
        overlay = draw_heatmap(right, heatmap, limit, signed)
        bar = top.colorbar(overlay, ax=[left, right], location="bottom", shrink=0.6, aspect=30)
        bar.set_ticks(list(scale_labels), labels=list(scale_labels.values()), **TEXT_STYLE)
        bar.ax.xaxis.set_inverted(signed)  # positive on the left, in the order of the columns
        centers, sizes = describer.patches(bag)
        sides = np.array(heatmap.shape[::-1])
        for number, (patch, *_) in enumerate(rows, start=1):
            draw_box(left, bag, patch.feature, patch.color, describer)
            corner = centers[patch.feature] + sizes[patch.feature] * np.array([0.5, -0.5])
            _draw_badge(left, np.clip(corner / sides, 0.05, 0.95), number, patch.color)
    for row_index, row in enumerate(rows):
        for column, patch in enumerate(row):
            ax = bottom.add_subplot(len(rows), len(row), row_index * len(row) + column + 1)
            _draw_cell(ax, patch, describer)
            ax.set_title(column_titles[column] if row_index == 0 else "", **TEXT_STYLE)
            if column == 0:
                _draw_badge(ax, (0, 0.5), row_index + 1, patch.color)
    return figure


def _draw_cell(ax: Axes, patch: Patch, describer: Describer) -> None:
    if has_patches(patch.bag):
        draw_patch(ax, patch.bag, patch.feature, patch.color, describer=describer)
    else:
        ax.text(0.5, 0.5, f"feature {patch.feature}", color=patch.color, ha="center", va="center")
        ax.set(xticks=[], yticks=[], box_aspect=1)
    lines = [patch.caption]
    if len(patch.caption) > MAX_CAPTION_LENGTH:
        lines = patch.caption.rsplit("/", 1)
    ax.set_xlabel("/\n".join(map(truncate_text, lines)), labelpad=2, **TEXT_STYLE)


def _draw_badge(ax: Axes, position: Any, number: int, color: str) -> None:
    """Draw `number` in a disc at `position`, in fractions of `ax` from its top left corner."""
    x, y = position
    style: dict[str, Any] = TEXT_STYLE | {"color": "white", "ha": "center", "va": "center"}
    disc = {"boxstyle": "circle,pad=0.2", "color": color}
    ax.text(x, 1 - y, str(number), bbox=disc, transform=ax.transAxes, **style)
