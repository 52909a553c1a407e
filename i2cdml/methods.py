"""The registry of named methods. Their modules are imported only when one is instantiated."""

from __future__ import annotations  # or help() would look for Pipeline, which is not imported

from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline


class Method(NamedTuple):
    """Import paths of a describer and an estimator, and their non-default parameters."""

    describer: str
    classifier: str
    settings: dict[str, Any] = {}

    @property
    def is_baseline(self) -> bool:
        return ".baselines." in self.classifier


SIFT, RICH, DEEP = "i2cdml:DenseSIFT", "i2cdml:RichSIFT", "i2cdml:DeepTokens"
PYRAMID = (1, 2, 4)
METHODS = {
    "nbnn": Method(SIFT, "i2cdml:NBNN"),
    "i2cdml": Method(SIFT, "i2cdml:I2CDML"),
    "i2cdml+spm": Method(SIFT, "i2cdml:I2CDML", {"grids": PYRAMID}),
    "i2cdml+weight": Method(SIFT, "i2cdml:I2CDML", {"weights": True}),
    "i2cdml+spm+weight": Method(SIFT, "i2cdml:I2CDML", {"grids": PYRAMID, "weights": True}),
    "i2cdml-diagonal": Method(SIFT, "i2cdml:I2CDML", {"metric": "diagonal"}),
    "best-sift": Method(RICH, "i2cdml:MultiView"),
    "best-deep": Method(
        DEEP,
        "i2cdml:MultiView",
        dict(weights=False, margin=1.0, dimensions=126, whitening=0.3, position_weight=0.5),
    ),
    "local-nbnn": Method(SIFT, "i2cdml.baselines.variants:LocalNBNN"),
    "bow-spm": Method(SIFT, "i2cdml.baselines.codebook:BagOfWords"),
    "fisher": Method(RICH, "i2cdml.baselines.codebook:FisherVectors"),
    "linear-probe": Method(DEEP, "i2cdml.baselines.embeddings:LinearProbe"),
    "nearest-centroid": Method(DEEP, "i2cdml.baselines.embeddings:NearestCentroid"),
}
#: Anomaly detectors, which are fitted on normal images only.
DETECTORS = {
    "one-class-sift": Method(
        "i2cdml:PatchSIFT",
        "i2cdml:OneClass",
        dict(patch_size=32, blur=0.4, weights=False, rotations=2),
    ),
    "one-class-deep": Method("i2cdml:PatchTokens", "i2cdml:OneClass", {"whitening": 0.0}),
}


def get_default_method() -> str:
    """Return "best-deep" if the `deep` extra is installed, else "best-sift". Imports neither."""
    return "best-deep" if find_spec("torch") and find_spec("transformers") else "best-sift"


def make_method(name: str, **settings: Any) -> Pipeline:
    """Return a named method as a pipeline from images to labels.

    `settings` are parameters of its describer, such as `DenseSIFT`, or of its classifier.

    Examples
    --------
    >>> make_method("i2cdml+weight", grids=(4,), step=16)
    Pipeline(steps=[('densesift', DenseSIFT(step=16)),
                    ('i2cdml', I2CDML(grids=(4,), weights=True))])
    """
    from sklearn.pipeline import make_pipeline

    if name not in (known := METHODS | DETECTORS):
        raise ValueError(f"Unknown method {name!r}. Choose from {', '.join(known)}.")
    method = known[name]
    pipeline = make_pipeline(resolve_name(method.describer)(), resolve_name(method.classifier)())
    return apply_settings(pipeline, method.settings | settings, name)


def get_steps_by_setting(pipeline: Pipeline) -> dict[str, Any]:
    """Map the name of each parameter to the step of `pipeline` that has it."""
    return {key: step for step in pipeline for key in step.get_params(deep=False)}


def apply_settings(pipeline: Pipeline, settings: dict[str, Any], name: str) -> Pipeline:
    """Set `settings` on the steps of `pipeline`, in place. Errors call the pipeline `name`."""
    owners = get_steps_by_setting(pipeline)
    for key, value in settings.items():
        if key not in owners:
            raise ValueError(f"{name} has no setting {key!r}. It has {', '.join(owners)}.")
        owners[key].set_params(**{key: value})
    return pipeline
