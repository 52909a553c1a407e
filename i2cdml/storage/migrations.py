"""Read model formats 1 to 3, with the scores that they gave.

Format 3 stores each part's state as a dictionary. Formats 1 and 2 store the raw bags with grayscale
images, and are first converted to that layout.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2cdml.beyond.encoding import Whitening, WhiteningEncoder
from i2cdml.beyond.one_class import PatchDistance
from i2cdml.beyond.patches import Projection
from i2cdml.beyond.query_weighting import QueryWeighting, WeightedSearch
from i2cdml.classifiers.calibration import Calibration, OODScorer, ScoreNormalizer
from i2cdml.classifiers.component import DistanceComponent, sample_images
from i2cdml.classifiers.intervals import compute_interval
from i2cdml.features.bag import Bag
from i2cdml.features.feature_set import FeatureSet
from i2cdml.features.image_record import ImageRecord
from i2cdml.features.memory_bank import (
    NORMAL_LABEL,
    ChangeSet,
    MemoryBank,
    ViewEncoder,
    compute_view_stds,
)
from i2cdml.learning.distance import LearnedDistance
from i2cdml.learning.validation import MIN_GROUPS_PER_CLASS
from i2cdml.search.ivf import CoarseQuantizer
from i2cdml.search.matching import ClassNeighborSearch
from i2cdml.storage.serializer import import_type


def migrate_header(header: dict[str, Any], arrays: dict[str, NDArray]) -> dict[str, Any]:
    """Return the decoded `header` with objects for its describer and estimator, as in format 4."""
    if header["format"] == 3:
        model, state = _construct(*header["estimator"]), header["state"]
        bank = _read_bank(state, is_one_class="matcher" in state)
    else:
        model = _construct(header["estimator"], header["parameters"])
        bank, state = _read_raw_bank(header, arrays), _convert_state(header, arrays)
    for view in bank.views:
        view.check_state()
    bank.check_state()
    model.bank_, model.changes_ = bank, ChangeSet()
    (_restore_detector if "matcher" in state else _restore_classifier)(model, state)
    describer = header.get("describer") or header.get("sift") and ["DenseSIFT", header["sift"]]
    return header | {"estimator": model, "describer": _construct(*describer) if describer else None}


def _construct(name: str, params: dict[str, Any]) -> Any:
    items = params.items()
    return import_type(name)(**{k: tuple(v) if isinstance(v, list) else v for k, v in items})


def _read_bank(state: dict[str, Any], is_one_class: bool) -> MemoryBank:
    metadata, collection = state["catalogue"], state.get("collection")
    thumbnails = np.split(metadata["pictures"], metadata["ends"][:-1])
    records = [
        ImageRecord(name, thumbnail.tobytes() or None, descriptor_hash=digest)
        for name, thumbnail, digest in zip(metadata["names"], thumbnails, metadata["digests"])
    ]
    bank = MemoryBank(
        global_descriptors=collection["summaries"]
        if collection
        else np.empty((len(records), 0, 0)),
        classes=np.array(metadata["classes"]),
        labels=metadata["labels"],
        group_ids=metadata["groups"],
        image_records=records,
    )
    if not collection:
        return replace(bank, views=[FeatureSet(**state["train"])])
    stored = collection["encoder"]
    encoder: ViewEncoder
    if is_one_class:
        encoder = Projection(stored["encoding"][0], axes=stored["axes"])
    else:
        transforms = {int(view): Whitening(**each) for view, each in stored["whitenings"].items()}
        encoder = replace(WhiteningEncoder(*stored["encoding"]), transforms=transforms)
    return replace(
        bank,
        encoder=encoder,
        views=[FeatureSet(**view) for view in collection["views"]],
        raw_bags=[Bag(**bag) for bag in collection["originals"]],
    )


def _restore_classifier(model: Any, state: dict[str, Any]) -> None:
    bank, levels = model.bank_, state["levels"]
    if not bank.embeddings:  # the raw descriptors are lost, so their moments get no columns
        stds = compute_view_stds(bank.views)
        model.bank_ = bank = replace(bank, embeddings=[stds[..., :0], stds])
    model.components_ = []
    for index, level in enumerate(levels):
        search = _read_search(level["matcher"], bank, view=index * len(bank.views) // len(levels))
        stored = dict(level["distance"])
        distance = LearnedDistance(class_bias=stored.pop("offsets", 0.0), **stored)
        model.components_.append(DistanceComponent(search, distance, level["indices"]))
        model.components_[-1].check_state()
    global_fits = model._fit_global_distances(bank)
    biases = state.get("mean_offsets", np.zeros((len(global_fits), 1, 1)))
    pairs = zip(global_fits, biases, strict=True)
    model.global_distances_ = [replace(fit[0], class_bias=bias[0]) for fit, bias in pairs]
    model.shares_ = state.get("shares", np.ones(len(levels)))

    params, settings = model._get_hyperparameters(), state.get("settings", {})
    model.fitted_params_ = {name: settings.get(name, value) for name, value in params.items()}
    # Without training matches or a size effect, a component cannot be extended.
    model.validated_count_ = 0 if levels[0]["indices"] is None else state["validated"]
    scorer_state = state.get("strangers")
    if scorer_state:
        model.leave_one_out_ = scorer_state["left_out"]
    else:
        terms = [each.compute_leave_one_out(sample_images(bank)) for each in model.components_]
        terms += [out_of_fold for _, out_of_fold in global_fits]
        model.leave_one_out_ = np.tensordot(model.shares_, terms, 1)
    scorer = OODScorer.fit(model.leave_one_out_, bank)
    if scorer_state:  # the larger z-score of the first two signals
        scorer = replace(
            scorer,
            coefficients=np.eye(2, 4) / scorer_state["spreads"][:, None],
            intercepts=-scorer_state["means"] / scorer_state["spreads"],
            normalizer=_read_normalizer(scorer_state["familiarity"]),
        )
    stored, reason = state["confidence"], "the file does not hold a valid estimate"
    calibration = Calibration(stored["temperature"], scorer, unknown_reason=reason)
    # Format 3 kept its estimate through updates, and did not correct it for very small classes.
    is_current = state.get("validated") == len(bank) and settings.get("validate")
    if stored.get("images") and is_current and bank.class_sizes.min() >= MIN_GROUPS_PER_CLASS:
        accuracy, count = stored["accuracy"], stored["images"]
        interval = compute_interval(np.array([accuracy]), np.array([count]))
        calibration = Calibration(stored["temperature"], scorer, accuracy, interval, count)
    model.calibration_ = calibration


def _restore_detector(model: Any, state: dict[str, Any]) -> None:
    """Format 3's detector is the case of a Euclidean metric, unit weights and no grid."""
    model.set_params(metric=False, weights=False, grid=1, rotations=1)
    mean_patches = model.bank_.global_descriptors[:, None]
    bank = replace(model.bank_, global_descriptors=mean_patches, classes=np.array([NORMAL_LABEL]))
    normalizer, model.global_normalizer_ = map(_read_normalizer, state["limits"])
    model.distances_ = [PatchDistance(_read_search(state["matcher"], bank, view=0), normalizer)]
    model.normalizer_ = replace(normalizer, median=0.0, threshold=1.0)
    model.bank_, model.left_out_ = bank, state["left_out"]
    model.left_out_strangeness_ = normalizer.normalize(model.left_out_)
    model.part_count_, model.is_aligned_ = len(set(bank.group_ids)), False
    model.supported_false_alarms_ = max(model.false_alarms, 1 / (model.part_count_ + 1))
    model.fitted_params_ = model.get_params()
    model.outliers_, model.copy_counts_, model.operating_points_ = [], {}, None


def _read_normalizer(state: dict[str, float]) -> ScoreNormalizer:
    return ScoreNormalizer(state["typical"], state["limit"], state["least_contrast"])


def _read_search(state: dict[str, Any], bank: MemoryBank, view: int) -> ClassNeighborSearch:
    arguments = {"bank": bank, "grid": state["grid"], "exact": state["exact"], "view": view}
    if "buckets" in state:
        arguments["quantizers"] = {
            int(cell): CoarseQuantizer(each["centres"], each["homes"], each["loans"])
            for cell, each in state["buckets"].items()
        }
    search = ClassNeighborSearch(**arguments)
    if isinstance(bank.encoder, WhiteningEncoder):
        weighting = QueryWeighting(**state.get("emphasis", {}))
        search = WeightedSearch(**vars(search), weighting=weighting)
    search.check_state()
    return search


def _read_raw_bank(header: dict[str, Any], arrays: dict[str, NDArray]) -> MemoryBank:
    """Return the bank of a format 1 or 2 file."""
    shapes, boundaries = arrays["picture_shapes"], arrays["starts"][1:-1]
    images = np.split(arrays["pictures"], shapes.prod(axis=1).cumsum()[:-1])
    columns = {
        name: np.split(arrays[name], boundaries)
        for name in arrays.keys() & {"descriptors", "positions", "views"}
    }
    bags = []
    for index, (pixels, shape) in enumerate(zip(images, shapes)):
        arguments: dict[str, Any] = {name: parts[index] for name, parts in columns.items()}
        bags.append(Bag(**arguments, image=pixels.reshape(shape) if pixels.size else None))
    encoder = ViewEncoder()
    if header["estimator"] == "MultiView":
        params, transforms = header["parameters"], {}
        for index, level in enumerate(header["levels"]):
            stored = arrays[f"mean{index}"], arrays[f"axes{index}"], level["position_weight"]
            transforms[level["view"]] = Whitening(*stored)
        encoder = WhiteningEncoder(
            params["dimensions"], params["whitening"], params["position_weight"], transforms
        )
    return replace(
        MemoryBank(encoder).encode(bags),
        classes=np.array(header["classes"]),
        labels=arrays["labels"],
        group_ids=np.arange(len(bags)),
        image_records=[ImageRecord.from_bag(bag) for bag in bags],
    )


def _convert_state(header: dict[str, Any], arrays: dict[str, NDArray]) -> dict[str, Any]:
    """Return the learned parts of a format 1 or 2 file in the layout of format 3."""
    levels = []
    for index, level in enumerate(header["levels"]):
        distance = {name: level[name] for name in ("steps", "strength", "history")}
        # An absent entry means the identity, so one that corruption has hidden must raise.
        for name, is_required in [("metrics", level["steps"]), ("weights", level["strength"])]:
            key = f"{name}{index}"
            distance[name] = arrays[key] if is_required else arrays.get(key)
        indices = None if "view" in level else arrays.get(f"indices{index}")
        levels.append({"matcher": level, "distance": distance, "indices": indices})
    state = header | {"levels": levels, "confidence": {"temperature": header["temperature"]}}
    return state | {"shares": np.array(header.get("shares", [1] * len(levels)), float)}
