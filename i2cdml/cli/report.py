"""The visual outputs of `predict`: a self-contained HTML report, and heatmap and mask files."""

import base64
import io
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from i2cdml._utils.files import open_atomic
from i2cdml._utils.text import escape_control_characters
from i2cdml.cli.output import CREATOR, check_output
from i2cdml.cli.task import Prediction
from i2cdml.features.image_record import make_thumbnail

MAX_REPORT_IMAGES = 5000
MAX_THUMBNAIL_SIDE = 256
# Bytes of all thumbnails before base64, which adds a third.
MAX_QUERY_BYTES, MAX_TRAINING_BYTES = 10_000_000, 3_000_000


class Report:
    """Collects the thumbnails of predictions for `paths`, and renders them as one page."""

    def __init__(self, task: Any, paths: list[Path]) -> None:
        if len(paths) > MAX_REPORT_IMAGES:
            raise ValueError(
                f"A report holds at most {MAX_REPORT_IMAGES} images, got {len(paths)}. Split them, "
                "or write a .csv file."
            )
        self.task, self.path_count = task, len(paths)
        self.names = _get_relative_paths(paths)  # a mailed page must not reveal the parents
        self.cards: list[dict[str, Any]] = []  # predicted rows, with what the template needs
        self.scale: dict[str, Any] | None = None

    def add(self, prediction: Prediction) -> None:
        images = [Image.open(io.BytesIO(make_thumbnail(prediction.bag) or b"")).convert("RGB")]
        if defect_map := self.task.get_defect_map(prediction):
            heatmap, self.scale = _colorize(defect_map.compute_heatmap(images[0].size[::-1]))
            opacity = Image.fromarray(np.uint8(0.8 * np.asarray(heatmap)))
            gray = images[0].convert("L").convert("RGB")  # or a red part would look anomalous
            images.insert(0, Image.composite(heatmap.convert("RGB"), gray, opacity))
        max_bytes = MAX_QUERY_BYTES // (self.path_count * len(images))
        card = prediction.row | {"name": self.names[prediction.row["path"]], "scores": None}
        card["images"] = [_encode_thumbnail(image, max_bytes) for image in images]
        self.cards.append(card | {"neighbors": prediction.nearest_images})

    def render(self) -> str:
        """Return the page. It holds each training image once, however many cards show it."""
        from jinja2 import Environment, StrictUndefined

        bank, thumbnails = self.task.estimator.bank_, {}
        neighbors = {image for card in self.cards for image in card["neighbors"]}
        for image in sorted(neighbors):
            if (pixels := bank.image_records[image].decode()) is not None:
                max_bytes = MAX_TRAINING_BYTES // len(neighbors)
                thumbnails[image] = _encode_thumbnail(Image.fromarray(pixels), max_bytes)
        sections = self.task.group_rows(self.cards)
        environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        environment.filters["text"] = lambda value: escape_control_characters(str(value))
        template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
        return template.render(
            sections=[section for section in sections if section[2]],
            card_count=len(self.cards),
            path_count=self.path_count,
            contents=self.task.format_contents(),
            training_names=bank.names,
            training_thumbnails=thumbnails,
            scale=self.scale,
        )


class MapWriter:
    """Writes `NAME.heatmap.png` and `NAME.mask.png` into `directory` for each of `paths`."""

    def __init__(self, task: Any, paths: list[Path], directory: Path) -> None:
        self.task, self.outputs = task, {}
        relative_paths = _get_relative_paths(paths)
        file_count = len(set(relative_paths.values()))
        # NAME is the shortest of these forms in which all the images differ.
        for get_name in (lambda path: path.stem, lambda path: path.with_suffix(""), str):
            names = {key: get_name(path) for key, path in relative_paths.items()}
            if len({str(name).casefold() for name in names.values()}) == file_count:
                break
        for key, name in names.items():
            self.outputs[key] = [directory / f"{name}.{kind}.png" for kind in ("heatmap", "mask")]
            for output in self.outputs[key]:
                output.parent.mkdir(parents=True, exist_ok=True)
                check_output(output, "figure")

    def add(self, prediction: Prediction) -> None:
        defect_map = self.task.get_defect_map(prediction)
        heatmap = _colorize(defect_map.compute_heatmap())[0]
        mask = Image.fromarray(defect_map.compute_mask()).convert("L")
        metadata = PngInfo()
        metadata.add_text("Creator", CREATOR)
        for image, output in zip((heatmap, mask), self.outputs[prediction.row["path"]]):
            with open_atomic(output) as file:
                image.save(file, "png", pnginfo=metadata)


def _get_relative_paths(paths: list[Path]) -> dict[str, Path]:
    """Map each of `paths` to its part below their deepest common directory."""
    root = os.path.commonpath([os.path.abspath(path.parent) for path in paths] or ["."])
    return {str(path): Path(os.path.relpath(path, root)) for path in paths}


def _colorize(heatmap: np.ndarray) -> tuple[Image.Image, dict[str, Any]]:
    """Return anomaly scores as a palette image, and the scale that all heatmaps share."""
    from matplotlib import colormaps

    from i2cdml.defect_maps import HEATMAP_LIMIT

    palette = colormaps["Reds"](np.arange(256), bytes=True)[:, :3]
    image = Image.fromarray((255 / HEATMAP_LIMIT * heatmap).clip(0, 255).round().astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image, {"limit": HEATMAP_LIMIT, "colors": palette[::51].tolist()}


def _encode_thumbnail(image: Image.Image, max_bytes: int) -> str:
    """Return `image` as a WebP data URL, downscaled until the file has at most `max_bytes`."""
    side = MAX_THUMBNAIL_SIDE
    while True:
        image.thumbnail((side, side))
        image.save(buffer := io.BytesIO(), "webp", quality=60, method=1)
        if buffer.tell() <= max_bytes or side == 1:
            return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        side = max(1, int(0.95 * max(image.size) * (max_bytes / buffer.tell()) ** 0.5))
