"""Anomaly maps: where an image is anomalous, and which normal patches are nearest."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from i2cdml import plots
from i2cdml.beyond.one_class import TOP_K_PATCHES, Finding, OneClass, compute_top_k_mean
from i2cdml.features.bag import GLOBAL_VIEW, Bag, get_view_ids
from i2cdml.features.describer import Describer
from i2cdml.features.memory_bank import MemoryBank

HEATMAP_LIMIT = 3.0  # the anomaly score at which every heatmap's color saturates


@dataclass(frozen=True, eq=False)
class DefectMap:
    """What `explain` returns for a `OneClass`: the `finding` of one image, as a map or a figure."""

    finding: Finding
    bag: Bag
    bank: MemoryBank
    describer: Describer

    @classmethod
    def from_finding(
        cls, detector: OneClass, bag: Bag, describer: Any, finding: Any = None
    ) -> Self:
        """Return the map of `bag`. Its `finding` is computed unless it is given."""
        return cls(finding or detector.findings([bag])[0], bag, detector.bank_, describer)

    @property
    def excess(self) -> NDArray:
        """Each patch's anomaly score, shape (m,), where 1 is the threshold."""
        return self.finding.patch_scores

    def compute_heatmap(self, shape: Any = None) -> NDArray:
        """Return the anomaly score of each pixel. The default `shape` is the image's own."""
        return compute_anomaly_map(self.excess, self.bag, self.describer, shape)

    def compute_mask(self) -> NDArray[np.bool_]:
        """Return the anomalous pixels: none for an accepted image, and otherwise at least one."""
        heatmap = self.compute_heatmap()
        if self.finding.familiar or self._is_rejected_globally():
            return np.full(heatmap.shape, not self.finding.familiar)
        # Interpolation lowers a narrow peak, which is then cut at half its height.
        return heatmap >= min(1, (heatmap.max() + np.median(heatmap)) / 2)

    def format_summary(self) -> list[str]:
        """Return the verdict, and a line for each of the most anomalous patches."""
        verdict = "Familiar" if self.finding.familiar else "Unfamiliar"
        verdict += " as a whole" * self._is_rejected_globally()
        lines = [f"{verdict}: anomaly score {self.finding.strangeness:.2f}, threshold 1"]
        for number, (patch, match) in enumerate(self._get_top_patches(), start=1):
            lines.append(f"Patch {number}: {patch.caption}, nearest to one in {match.caption}")
        return lines

    def figure(self) -> Figure:
        """Draw the heatmap, and the most anomalous patches beside their nearest normal ones."""
        heatmap = self.compute_heatmap(np.shape(self.bag.image))  # type: ignore[arg-type]
        titles = ["This image", "Nearest normal patch"]
        ticks = {0: "0", 1: "threshold", HEATMAP_LIMIT: f"≥ {HEATMAP_LIMIT:g}"}
        arguments = self.describer, self.bag, heatmap, self._get_top_patches(), titles, ticks
        return plots.draw_explanation(self.format_summary()[0], *arguments, HEATMAP_LIMIT, False)

    def _is_rejected_globally(self) -> bool:
        return not self.finding.familiar and compute_top_k_mean(self.excess) <= 1

    def _get_top_patches(self) -> list[list[plots.Patch]]:
        """Return the highest-scoring patches that do not overlap, each with its match."""
        features = np.flatnonzero(get_view_ids(self.bag) != GLOBAL_VIEW)
        centers = sizes = None
        if plots.has_patches(self.bag):
            centers, sizes = (array[features] for array in self.describer.patches(self.bag))
        train, pairs = self.bank.views[0], []
        for peak in plots.select_peaks(self.excess, centers, sizes, TOP_K_PATCHES):
            row = self.finding.neighbours[peak]
            name = self.bank.names[train.image_ids[row]]
            patch = plots.Patch(
                self.bag, features[peak], plots.RED, f"score {self.excess[peak]:.2f}"
            )
            match = plots.Patch(*plots.locate_feature(self.bank, train, row), plots.BLUE, name)
            pairs.append([patch, match])
        return pairs


def compute_anomaly_map(scores: NDArray, bag: Bag, describer: Any, shape: Any = None) -> NDArray:
    """Interpolate the `scores` of the local features of `bag` to `shape`, or to the image's own."""
    centers, sizes = (array[get_view_ids(bag) != GLOBAL_VIEW] for array in describer.patches(bag))
    shape = shape or getattr(bag, "original_shape", None)
    return plots.compute_heatmap(scores, centers, sizes, np.shape(bag.image), shape)  # type: ignore[arg-type]
