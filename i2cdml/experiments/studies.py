"""The experiments that the book reports: the paper's own, and the studies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import or_
from typing import Any

from sklearn.pipeline import make_pipeline

from i2cdml.baselines.embeddings import NearestCentroid
from i2cdml.baselines.variants import ImageToImage, QuantizedNBNN, Uncorrected
from i2cdml.beyond.multiscale_sift import RichSIFT
from i2cdml.beyond.multiview import MultiView
from i2cdml.beyond.vit import DeepTokens
from i2cdml.classifiers.estimators import NBNN
from i2cdml.features.sift import DenseSIFT
from i2cdml.methods import PYRAMID

SEEDS = (0, 1, 2, 3, 4)
DEVELOPMENT_SEEDS = (100,)
CALTECH_GRIDS = (1, 2, 3, 4, 5, 6, 7)
LEARNERS = ("nbnn", "i2cdml", "i2cdml+weight")
RICH = ("best-sift", "fisher")
DEEP = ("best-deep", "linear-probe")
DATASETS = ("corel10", "scene15", "caltech101")


@dataclass(frozen=True)
class MethodConfig:
    """A method under some `settings`, which `variant` names unless they only set the grids.

    `train` overrides the experiment's number of training images per class; a tuple draws one class
    for each of its sizes. `estimator` is what `method` stands for, if that is no method's name.
    """

    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    variant: str = ""
    train: int | tuple[int, ...] | None = None
    estimator: Any = None


@dataclass(frozen=True)
class Experiment:
    """Each of `configs` on each of `seeds`. `evaluate` documents the next four fields.

    With `ways`, each seed pools `episode_count` episodes into one record. `subset` first reduces
    the dataset to a number of classes and of images per class.
    """

    configs: list[MethodConfig]
    seeds: Sequence[int] = SEEDS
    train: int | None = None
    test: int | None = None
    folds: int | None = None
    ways: int | None = None
    episode_count: int = 1
    subset: tuple[int, int] | None = None


def make_grid_sweep(grids: tuple[int, ...]) -> list[MethodConfig]:
    """Return the three `LEARNERS` on each of `grids`, and on the pyramid of them all."""
    configs = [MethodConfig(method, {"grids": (grid,)}) for grid in grids for method in LEARNERS]
    pyramid_methods = ("nbnn", "i2cdml+spm", "i2cdml+spm+weight") if len(grids) > 1 else ()
    return configs + [MethodConfig(method, {"grids": tuple(grids)}) for method in pyramid_methods]


def make_density_sweep(steps: tuple[int, ...], grid: int) -> list[MethodConfig]:
    """Return NBNN and I2CDML with patches at each of `steps` pixels apart."""
    variants = {f"step {step}": {"step": step} for step in steps}
    return _make_variants(("nbnn", "i2cdml"), grid, variants)


def _make_variants(methods: Sequence[str], grid: int, variants: dict) -> list[MethodConfig]:
    return [
        MethodConfig(method, {"grids": (grid,)} | settings, variant)
        for variant, settings in variants.items()
        for method in methods
    ]


def _accumulate_settings(variants: dict[str, dict]) -> dict[str, dict]:
    """Give each variant the settings of those before it too."""
    return dict(zip(variants, accumulate(variants.values(), or_)))


def _make_scene_choices() -> list[MethodConfig]:
    plain = {"solver": "paper", "validate": False, "max_steps": 60}
    features = {
        "default": {},
        "no contrast floor": {"contrast_floor": 0},
        "contrast floor 0.4": {"contrast_floor": 0.4},
        "blur 0.3": {"blur": 0.3},
        "blur 0.8": {"blur": 0.8},
    }
    metrics = {
        "plain steps, λ = 0.5": plain | {"tradeoff": 0.5},
        "plain steps, λ = 0.9": plain | {"tradeoff": 0.9},
        "plain steps, λ = 1": plain,
        "λ = 0.9": {"tradeoff": 0.9},
        "up to 100 steps": {"max_steps": 100},
        "margin 0.005": {"margin": 0.005},
        "margin 0.08": {"margin": 0.08},
        "shared metric": {"metric": "shared"},
        "diagonal metrics": {"metric": "diagonal"},
    }
    weights = {
        "default": {},
        "weight margin 0.04": {"weight_margin": 0.04},
        "weights alone": {"metric": "euclidean"},
    }
    return [
        *_make_variants(["nbnn", "i2cdml"], 4, features),
        *_make_variants(["i2cdml"], 4, metrics),
        *_make_variants(["i2cdml+weight"], 4, weights),
    ]


def _make_caltech_choices() -> list[MethodConfig]:
    sizes = {f"{side} pixels": {"max_side": side} for side in (150, 200, 300)}
    weights_only = {variant: size | {"metric": "euclidean"} for variant, size in sizes.items()}
    return _make_variants(["nbnn"], 5, sizes) + _make_variants(["i2cdml+weight"], 5, weights_only)


def _make_search_comparison(grid: int) -> list[MethodConfig]:
    return _make_variants(LEARNERS, grid, {"approximate": {}, "exact": {"exact": True}})


def _make_ablation() -> list[MethodConfig]:
    """Return the steps from one plain view to `best-sift`."""
    initial = {"mirrored": (), "plain": (48,), "colour": (), "position_weight": 0.0}
    initial |= {"merging": 0.0, "weights": False, "metric": "euclidean", "dimensions": 126}
    steps: dict[str, dict] = {
        "one centred view": initial | {"emphasis": False, "whitening": 0.0},
        "whitening": {"whitening": 0.8},
        "soft positions": {"position_weight": 1.3},
        "five sizes": {"plain": (16, 32, 48, 72, 96)},
        "mirroring": {"mirrored": (16, 32, 72), "plain": (48, 96)},
        "colour": {"colour": (48,)},
        "learned merge": {"merging": 0.5},
        "weights": {"weights": True},
        "metrics": {"metric": "full", "dimensions": 62},
        "emphasis": {"emphasis": True},
    }
    baseline = MethodConfig("nbnn", {"grids": (4,)}, "NBNN")
    return [baseline, *_make_variants(["best-sift"], 1, _accumulate_settings(steps))]


def _make_fisher_choices() -> list[MethodConfig]:
    variants: dict[str, dict] = {
        "64 Gaussians, 2×2 cells": {"components": 64, "grids": (2,)},
        "32 Gaussians, 3×3 cells": {"components": 32, "grids": (3,)},
        "256 Gaussians, one cell": {"components": 256, "grids": (1,)},
        "512 Gaussians, one cell": {"components": 512, "grids": (1,)},
    }
    return [MethodConfig("fisher", settings, variant) for variant, settings in variants.items()]


def _make_bridge() -> list[MethodConfig]:
    """Return the steps from the paper's stated features towards its Caltech figures."""
    steps: dict[str, dict] = {
        "16-pixel patches, weights alone": {"grids": (5,), "metric": "euclidean"},
        "40-pixel patches": {"patch_size": 40},
        "blur 1 and a floor of 0.2": {"blur": 1.0, "contrast_floor": 0.2},
        "centred, at unit length": {"max_side": 200, "whitening": 0.0, "dimensions": 126},
        "half whitened": {"whitening": 0.5},
        "pyramid of 3, 5 and 7": {"grids": (3, 5, 7)},
    }
    # With these settings, `MultiView` is the paper's method on whitened descriptors.
    whitened = make_pipeline(DenseSIFT(), MultiView(position_weight=0, merging=0, emphasis=False))
    configs = []
    for variant, settings in _accumulate_settings(steps).items():
        estimator = whitened if "whitening" in settings else None
        configs.append(MethodConfig("i2cdml+weight", settings, variant, estimator=estimator))
    return configs


def _make_imbalance_comparison() -> list[MethodConfig]:
    """Return `best-sift` on imbalanced classes, beside other remedies for class imbalance."""
    sizes = (60, 40, 20, 8, 4, 2)
    classifier = Uncorrected(metric="euclidean", dimensions=126, emphasis=False)
    uncorrected = make_pipeline(RichSIFT(), classifier)
    return [
        MethodConfig("best-sift", variant="offsets", train=sizes),
        MethodConfig("best-sift", variant="no offsets", train=sizes, estimator=uncorrected),
        MethodConfig("best-sift", variant="at most 4", train=tuple(min(size, 4) for size in sizes)),
        MethodConfig("fisher", variant="balanced", train=sizes),
    ]


def _make_size_sweep(methods: Sequence[str], sizes: Sequence[int]) -> list[MethodConfig]:
    return [MethodConfig(name, {}, f"{size} images", size) for size in sizes for name in methods]


def _make_boiman_comparisons(max_side: int) -> list[MethodConfig]:
    """Return exact NBNN beside its two ablations, all on the same descriptors."""
    sift = {"step": 16, "max_side": max_side}
    configs = [
        MethodConfig("nbnn", sift | {"exact": True}),
        MethodConfig("image-to-image", sift, estimator=make_pipeline(DenseSIFT(), ImageToImage())),
    ]
    for words in (100, 1000, 4000):
        quantized = make_pipeline(DenseSIFT(), QuantizedNBNN(words))
        configs.append(MethodConfig("quantized-nbnn", sift, f"{words} words", estimator=quantized))
    return configs


def _make_few_shot_experiment(max_side: int, subset: tuple[int, int]) -> Experiment:
    """Return 5-way episodes for image-to-class methods and baselines, on SIFT and on DINOv2."""
    pooled_sift = make_pipeline(DenseSIFT(max_side=max_side), NearestCentroid(grid=4))
    methods = [
        MethodConfig("nearest-centroid-sift", estimator=pooled_sift),
        *_make_variants(["nbnn", "i2cdml"], 4, {"": {}}),
        MethodConfig("nearest-centroid", estimator=make_pipeline(DeepTokens(), NearestCentroid())),
        MethodConfig("nbnn-deep", estimator=make_pipeline(DeepTokens(), NBNN())),
        MethodConfig("linear-probe"),
    ]
    configs = [replace(each, variant=f"{k}-shot", train=k) for k in (1, 5) for each in methods]
    return Experiment(configs, seeds=(0,), test=10, ways=5, episode_count=50, subset=subset)


#: For each study, its experiment on each dataset.
STUDIES: dict[str, dict[str, Experiment]] = {
    "beyond": dict.fromkeys(DATASETS, Experiment([*map(MethodConfig, ("local-nbnn", *RICH))])),
    "deep": dict.fromkeys(DATASETS, Experiment([*map(MethodConfig, DEEP)])),
    "few": {
        "scene15": Experiment(_make_size_sweep(RICH, (2, 5, 15)), test=50),
        "caltech101": Experiment(_make_size_sweep(RICH, (2, 5))),
    },
    "few-deep": {
        "scene15": Experiment(_make_size_sweep(DEEP, (2, 5, 15))),
        "caltech101": Experiment(_make_size_sweep(DEEP, (2, 5))),
    },
    "ablation": {
        "scene15": Experiment(_make_ablation(), (100, 101), test=100),
        "caltech101": Experiment(_make_ablation(), (100, 101)),
    },
    "fisher": {
        "scene15": Experiment(_make_fisher_choices(), DEVELOPMENT_SEEDS, test=100),
        "caltech101": Experiment(_make_fisher_choices(), DEVELOPMENT_SEEDS),
    },
    "choices": {
        "scene15": Experiment(_make_scene_choices(), DEVELOPMENT_SEEDS, test=100),
        "caltech101": Experiment(_make_caltech_choices(), DEVELOPMENT_SEEDS),
    },
    "bridge": {"caltech101": Experiment(_make_bridge())},
    "uneven": dict.fromkeys(DATASETS, Experiment(_make_imbalance_comparison(), range(10))),
    "density": {"caltech101": Experiment(make_density_sweep((32, 16), 5))},
    "exact": {
        "corel10": Experiment(_make_search_comparison(4), DEVELOPMENT_SEEDS),
        "scene15": Experiment(_make_search_comparison(4), DEVELOPMENT_SEEDS, test=100),
        "caltech101": Experiment(_make_search_comparison(5), DEVELOPMENT_SEEDS),
    },
    "boiman": {
        "scene15": Experiment(_make_boiman_comparisons(500), train=30, test=20),
        "caltech101": Experiment(_make_boiman_comparisons(200), test=5),
    },
    "few-shot": {
        "scene15": _make_few_shot_experiment(500, subset=(15, 20)),
        "caltech101": _make_few_shot_experiment(200, subset=(21, 15)),
    },
}


def get_dataset_names(study: str | None) -> list[str]:
    """Return the datasets of `study`, or those of the paper's reproduction if it is None."""
    if study is not None and study not in STUDIES:
        raise ValueError(f"Unknown study {study!r}. Choose from {', '.join(STUDIES)}.")
    return list(DATASETS if study is None else STUDIES[study])


def get_experiment(dataset: str, study: str | None) -> Experiment:
    """Return the experiment of `study` on `dataset`, or the paper's if `study` is None."""
    if study is None and dataset == "caltech101":
        return Experiment(make_grid_sweep(CALTECH_GRIDS))
    if study is None:
        return Experiment([*make_grid_sweep(PYRAMID), MethodConfig("bow-spm")])
    if dataset not in get_dataset_names(study):
        raise ValueError(f"The study {study!r} runs on {', '.join(STUDIES[study])} only.")
    return STUDIES[study][dataset]


def get_file_name(dataset: str, study: str | None = None) -> str:
    """Return the name of the file that holds an experiment's records."""
    return f"{dataset}.csv" if study is None else f"{dataset}-{study}.csv"
