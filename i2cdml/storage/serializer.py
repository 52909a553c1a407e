"""Estimators and dataclasses in a NumPy zip archive: a JSON header, and an entry for each array.

Loading constructs only the types in `TYPE_MODULES`, so a file cannot run code.
"""

import json
import os
import zipfile
from dataclasses import fields
from pkgutil import resolve_name
from typing import IO, Any

import numpy as np
from numpy.lib.format import read_array, write_array
from numpy.typing import NDArray

#: The module of each type that can be stored. Types and field names are part of the format.
TYPE_MODULES = {
    "Bag": "features.bag",
    "FeatureSet": "features.feature_set",
    "ImageRecord": "features.image_record",
    "ChangeSet": "features.memory_bank",
    "MemoryBank": "features.memory_bank",
    "ViewEncoder": "features.memory_bank",
    "DenseSIFT": "features.sift",
    "CoarseQuantizer": "search.ivf",
    "ClassNeighborSearch": "search.matching",
    "LearnedDistance": "learning.distance",
    "DistanceComponent": "classifiers.component",
    "SizeEffect": "classifiers.component",
    "OODScorer": "classifiers.calibration",
    "ScoreNormalizer": "classifiers.calibration",
    "Calibration": "classifiers.calibration",
    "I2CDML": "classifiers.estimators",
    "NBNN": "classifiers.estimators",
    "RichSIFT": "beyond.multiscale_sift",
    "DeepTokens": "beyond.vit",
    "Whitening": "beyond.encoding",
    "WhiteningEncoder": "beyond.encoding",
    "QueryWeighting": "beyond.query_weighting",
    "WeightedSearch": "beyond.query_weighting",
    "CentroidDistance": "beyond.fusion",
    "MultiView": "beyond.multiview",
    "PatchSIFT": "beyond.patches",
    "PatchTokens": "beyond.patches",
    "Projection": "beyond.patches",
    "PatchDistance": "beyond.one_class",
    "OneClass": "beyond.one_class",
}


def import_type(name: str) -> type:
    """Return the storable type called `name`."""
    return resolve_name(f"i2cdml.{TYPE_MODULES[name]}:{name}")


class Encoder:
    """Turns objects into JSON values, and collects their `arrays` and the `blob` of their bytes.

    An estimator is its parameters and its fitted attributes, and a dataclass is its fields. An
    object that occurs twice is stored once.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray] = {}
        self.blob = bytearray()
        self._object_ids: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON value that stands for `value`."""
        match value:
            case np.generic():
                return value.item()
            case None | int() | float() | str():
                return value
            case os.PathLike():
                return os.fspath(value)
            case np.random.RandomState():  # its seeds have been drawn
                return None
            case list():
                return [self.encode(item) for item in value]
            case tuple() | range():
                return {"tuple": self.encode(list(value))}
            case dict():
                return {"dict": [self.encode(list(item)) for item in value.items()]}
            case bytes():
                self.blob += value
                return {"bytes": [len(self.blob) - len(value), len(self.blob)]}
            case np.ndarray():
                name = f"array{len(self.arrays)}"
                self.arrays[name] = _downcast_losslessly(value)
                return {"entry": name, "dtype": value.dtype.str}
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> dict[str, Any]:
        name = type(value).__name__
        if name not in TYPE_MODULES or type(value).__module__ != f"i2cdml.{TYPE_MODULES[name]}":
            raise ValueError(f"Only i2cdml's own estimators can be saved, got {name}.")
        if id(value) in self._object_ids:
            return {"reference": self._object_ids[id(value)]}
        self._object_ids[id(value)] = object_id = len(self._object_ids)
        if hasattr(value, "get_params"):
            arguments = value.get_params(deep=False)
            attributes = {key: item for key, item in vars(value).items() if key.endswith("_")}
        else:
            arguments = {field.name: getattr(value, field.name) for field in fields(value)}
            attributes = {}
        return {
            "type": name,
            "id": object_id,
            "arguments": {key: self.encode(item) for key, item in arguments.items()},
            "attributes": {key: self.encode(item) for key, item in attributes.items()},
        }


class Decoder:
    """The inverse of `Encoder`. It calls `check_state` on each object that has that method."""

    def __init__(self, arrays: dict[str, NDArray]) -> None:
        self.arrays = arrays
        self._objects: dict[int, Any] = {}

    def decode(self, tree: Any) -> Any:
        """Return the object that the JSON value `tree` stands for."""
        match tree:
            case list():
                return [self.decode(item) for item in tree]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": items}:
                return dict(self.decode(items))
            case {"bytes": [start, stop]}:
                return self.arrays["blob"][start:stop].tobytes()
            case {"entry": name, "dtype": dtype}:
                return self.arrays[name].astype(dtype, copy=False)
            case {"reference": object_id}:
                return self._objects[object_id]
            case {"type": name, "id": object_id, "arguments": arguments, "attributes": attributes}:
                value = import_type(name)(**self.decode(arguments))
                vars(value).update(self.decode(attributes))
                if hasattr(value, "check_state"):
                    value.check_state()
                self._objects[object_id] = value
                return value
            case dict():
                return {key: self.decode(item) for key, item in tree.items()}
        return tree


def write_archive(header: dict[str, Any], file: IO[bytes]) -> None:
    """Write `header`, whose values may be any storable objects, to `file`."""
    encoder = Encoder()
    text = json.dumps({key: encoder.encode(value) for key, value in header.items()})
    arrays = {
        "header": np.frombuffer(text.encode(), np.uint8),
        "blob": np.frombuffer(encoder.blob, np.uint8),
    }
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, array in (arrays | encoder.arrays).items():
            # The header and the positions compress well. Other entries would only load slower.
            is_compressible = name == "header" or array.shape[1:] == (2,)
            archive.compression = zipfile.ZIP_DEFLATED if is_compressible else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                write_array(entry, array, allow_pickle=False)


def read_archive(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, NDArray]]:
    """Return the undecoded header, and the arrays by name."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with archive.open(info) as entry:
                arrays[info.filename.removesuffix(".npy")] = read_array(entry, allow_pickle=False)
                if entry.read(1):  # an entry's CRC is checked only at its end
                    raise ValueError(f"The entry {info.filename} has trailing bytes.")
    return json.loads(arrays.pop("header").tobytes()), arrays


def _downcast_losslessly(array: NDArray) -> NDArray:
    """Return a float `array` in the smallest dtype that represents it exactly."""
    for dtype in (np.float16, np.float32) if array.dtype.kind == "f" else ():
        with np.errstate(over="ignore"):
            downcast = array.astype(dtype)
        if np.array_equal(downcast, array):
            return downcast
    return array
