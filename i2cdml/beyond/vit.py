"""Patch tokens of a pretrained vision transformer, as local features. Needs the `deep` extra.

`transformers` holds the only definition of the network. Importing it takes seconds, so a saved
model describes a few images with an ONNX export of that definition, made once and cached.
"""

import hashlib
import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from i2cdml._utils.files import get_cache_directory, open_atomic
from i2cdml._utils.parallel import THREAD_COUNT, track_progress
from i2cdml._utils.validation import require_option, require_type, validate_params
from i2cdml.features.bag import GLOBAL_VIEW, Bag, get_pixel_centers, make_point_grid
from i2cdml.features.describer import (
    Describer,
    map_images,
    raise_image_errors,
    try_map_images,
    validate_images,
)
from i2cdml.features.image_io import ImageLike, InvalidImageError, load_image
from i2cdml.features.image_record import encode_jpeg, normalize_min_max

type Tokens = tuple[NDArray, NDArray]

DEFAULT_NETWORK = "facebook/dinov2-small"
MAX_ONNX_IMAGE_COUNT = 16  # more images in one call justify importing PyTorch, which finds a GPU
MAX_EXPORT_ERROR = 0.005  # relative to PyTorch's tokens
GRID_SIDE = 16  # the image is resized to this many patches along each side
GLOBAL_FEATURE_COUNT = 4
#: Architectures whose output starts with a class token and ends with the patches, row by row.
MODEL_TYPES = ("dinov2", "dinov2_with_registers", "dinov3_vit", "vit", "vit_msn", "deit", "beit")
IMAGENET_STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_LOCK = RLock()  # serializes loading and inference; each runtime has its own threads


class NetworkDescriber(Describer):
    """The base class of describers that have a `network` parameter."""

    network: str
    _constraints = {"network": require_type("a name on the hub or a directory", str, os.PathLike)}

    def get_network(self) -> Network:
        """Return the network, at the revision that a loaded model was saved with."""
        validate_params(self)
        return load_network(self.network, self.expected_revision)

    def compute_tokens(self, pixels: NDArray, layers: Sequence[int] = (-1,)) -> Tokens:
        """Call `Network.compute_tokens`. Only a loaded model prefers the ONNX export."""
        return self.get_network().compute_tokens(pixels, layers, bool(self.expected_checksum))

    def checksum(self) -> str:
        """Return 16 characters that change with any weight of the network."""
        return self.get_network().checksum

    def get_revision(self) -> str | None:
        return self.expected_revision if self.expected_checksum else self.get_network().revision

    def try_transform(self, X: Iterable[ImageLike]) -> list[Bag | InvalidImageError]:
        images = validate_images(X)
        self.get_network().uses_torch |= len(images) > MAX_ONNX_IMAGE_COUNT
        return super().try_transform(images)

    def fit_transform(self, X: Iterable[ImageLike], y: Any = None) -> list[Bag]:
        images = validate_images(X)
        # Inference is slow, so report invalid images before it starts.
        map_images(lambda image: load_image(image, 1).shape, images, "Checking images")
        return super().fit_transform(images)


class DeepTokens(NetworkDescriber):
    """Describe an image by a transformer's patch tokens, average-pooled by default to an 8x8 grid.

    Four global features follow them in the bag: the class token, the mean token, a center-weighted
    mean, and each coordinate's maximum plus minimum. DINOv2 is by Oquab et al. (2023).

    Parameters
    ----------
    network : str
        A name on the Hugging Face hub, or a directory, of DINOv2, DINOv3, ViT, DeiT or BEiT. It
        runs on a GPU if PyTorch finds one.
    pooling : int
        The side of the block of tokens that is averaged into one feature. It must divide 16.
    """

    _constraints = NetworkDescriber._constraints | {"pooling": require_option(1, 2, 4, 8, 16)}

    def __init__(self, network: str = DEFAULT_NETWORK, pooling: int = 2) -> None:
        self.network = network
        self.pooling = pooling

    def describe(self, image: ImageLike) -> Bag:
        return raise_image_errors(self.describe_all([image]))[0]

    def describe_all(self, images: list[ImageLike]) -> list[Bag | InvalidImageError]:
        network = self.get_network()
        side = GRID_SIDE * network.patch_size

        def load_pixels(image: ImageLike) -> tuple[NDArray, str]:
            loaded = load_image(image, lambda *_: (side, side))
            return loaded.to_rgb(), loaded.content_hash

        results: list[Any] = []
        has_gpu = len(images) > MAX_ONNX_IMAGE_COUNT and network.model.device.type != "cpu"
        batch_size = 64 if has_gpu else 8
        for start in track_progress(range(0, len(images), batch_size), "Describing images"):
            results += try_map_images(load_pixels, images[start : start + batch_size])
            if valid := [i for i in range(start, len(results)) if isinstance(results[i], tuple)]:
                tokens = self.compute_tokens(np.stack([results[index][0] for index in valid]))
                for index, (class_token,), (patch_tokens,) in zip(valid, *tokens):
                    results[index] = self._make_bag(class_token, patch_tokens, *results[index])
        return results

    def count(self, image: ImageLike) -> int:
        validate_params(self)
        load_image(image, 1)
        return (GRID_SIDE // self.pooling) ** 2 + GLOBAL_FEATURE_COUNT

    def patches(self, bag: Bag) -> tuple[NDArray, NDArray]:
        side = np.shape(bag.image)[0]  # type: ignore[arg-type]
        is_local = np.arange(len(bag)) < (GRID_SIDE // self.pooling) ** 2  # stored bags lack views
        return get_pixel_centers(bag), np.where(is_local, side * self.pooling // GRID_SIDE, side)

    def _make_bag(self, class_token: NDArray, grid: NDArray, rgb: NDArray, digest: str) -> Bag:
        side = GRID_SIDE // self.pooling
        pooled = grid.reshape(side, self.pooling, side, self.pooling, -1).mean(axis=(1, 3))
        tokens = grid.reshape(GRID_SIDE**2, -1)
        window = np.exp(-(np.linspace(-1, 1, GRID_SIDE) ** 2) / 0.6)
        center_mean = np.average(tokens, axis=0, weights=np.outer(window, window).ravel())
        extremes = tokens.max(axis=0) + tokens.min(axis=0)
        global_features = [class_token, tokens.mean(axis=0), center_mean, extremes]
        offsets = (np.arange(side) + 0.5) / side
        centers = make_point_grid(offsets, offsets)
        return Bag(
            descriptors=np.vstack([pooled.reshape(side**2, -1), global_features], dtype=np.float32),
            positions=np.vstack([centers, [(0.5, 0.5)] * GLOBAL_FEATURE_COUNT], dtype=np.float32),
            image=normalize_min_max(rgb.mean(axis=2)),
            views=np.repeat(np.array([0, GLOBAL_VIEW], np.int8), [side**2, GLOBAL_FEATURE_COUNT]),
            photo=encode_jpeg((255 * rgb).round().astype(np.uint8)),
            content_hash=digest,
        )


class Network:
    """The network `name` at the hub commit `revision`, or in a directory if that is None."""

    def __init__(self, name: str, revision: str | None, cache_directory: Path) -> None:
        self.name = name
        self.revision = revision
        self.cache_directory = cache_directory
        self.uses_torch = False  # True once the process has paid for importing it
        self._sessions: dict[tuple[int, ...], Any] = {}
        metadata_path = cache_directory / "metadata.json"
        try:
            metadata = json.loads(metadata_path.read_bytes())
        except OSError, ValueError:
            metadata = self._compute_metadata()
            with suppress(OSError):  # the cache may be read-only
                cache_directory.mkdir(parents=True, exist_ok=True)
                with open_atomic(metadata_path) as file:
                    file.write(json.dumps(metadata).encode())
        self.checksum: str = metadata["checksum"]
        self.patch_size: int = metadata["patch_size"]
        self.layer_count: int = metadata["layer_count"]
        self.mean, self.std = np.array(metadata["statistics"], np.float32)

    def compute_tokens(
        self, pixels: NDArray, layers: Sequence[int] = (-1,), prefer_onnx: bool = False
    ) -> Tokens:
        """Return the class tokens (N, L, d) and patch tokens (N, L, rows, columns, d) of `layers`.

        `pixels` is RGB from 0 to 1, shape (N, h, w, 3); the patch size must divide h and w.
        `layers` count from 1, or from the end if negative. Each passes the final layer norm.
        """
        if not all(1 <= abs(layer) <= self.layer_count for layer in layers):
            raise ValueError(f"`layers` must be from 1 to {self.layer_count}, got {layers}.")
        depths = tuple(int(layer) % (self.layer_count + 1) for layer in layers)
        inputs = ((pixels - self.mean) / self.std).transpose(0, 3, 1, 2).astype(np.float32)
        with _LOCK:
            if prefer_onnx and not self.uses_torch and (session := self._get_session(depths)):
                tokens = session.run(None, {"inputs": inputs})[0]
            else:
                tokens = self._run_torch(inputs, depths)
        rows, columns = (side // self.patch_size for side in pixels.shape[1:3])
        patches = tokens[:, :, -rows * columns :]
        return tokens[:, :, 0], patches.reshape(*tokens.shape[:2], rows, columns, -1)

    @cached_property
    def model(self) -> Any:
        """The PyTorch model, on the best device."""
        with _LOCK, _explain_load_errors(self.name):
            import torch
            import transformers

            directory = _find_directory(self.name, self.revision)
            model_type = json.loads((directory / "config.json").read_bytes()).get("model_type")
            if model_type not in MODEL_TYPES:
                raise ValueError(f"its type is {model_type!r}, not one of {', '.join(MODEL_TYPES)}")
            load = partial(
                transformers.AutoModel.from_pretrained,
                self.name,
                revision=self.revision,
                trust_remote_code=False,
                dtype=torch.float32,
                output_loading_info=True,
            )
            with _silence_logger("transformers"):  # it warns of each unused head
                try:
                    model, report = load(local_files_only=True)
                except OSError:
                    model, report = load()
            model.pooler = None  # unused, and random if the file has none
            if missing := sorted(key for key in report["missing_keys"] if "pooler." not in key):
                raise ValueError(f"it lacks some of its weights, such as {missing[0]}")
            torch.set_num_threads(min(torch.get_num_threads(), THREAD_COUNT))
            device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
            return model.eval().to(device)

    def _compute_metadata(self) -> dict[str, Any]:
        weights = [weight.numpy(force=True) for weight in self.model.parameters()]
        from transformers import ImageProcessingMixin

        directory = _find_directory(self.name, self.revision)
        processor = IMAGENET_STATISTICS.copy()
        with suppress(OSError):  # a directory of weights alone
            processor |= ImageProcessingMixin.get_image_processor_dict(directory)[0]
        statistics = [processor[key] for key in IMAGENET_STATISTICS]
        arrays = map(np.ascontiguousarray, [*np.array(statistics, np.float32), *weights])
        # The weights' names and order change between releases of `transformers`.
        digests = sorted(hashlib.sha256(array.data).digest() for array in arrays)
        return {
            "checksum": hashlib.sha256(b"".join(digests)).hexdigest()[:16],
            "patch_size": self.model.config.patch_size,
            "layer_count": self.model.config.num_hidden_layers,
            "statistics": statistics,
        }

    def _run_torch(self, inputs: NDArray, depths: tuple[int, ...]) -> NDArray:
        self.uses_torch = True
        with _select_layers(self.model, depths) as module:
            import torch

            return module(torch.from_numpy(inputs).to(self.model.device)).numpy(force=True)

    def _get_session(self, depths: tuple[int, ...]) -> Any:
        """Return the ONNX session for the layers at `depths`, or None if PyTorch must run them."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on by default
        if depths not in self._sessions:
            self._sessions[depths] = None
            directory = self.cache_directory / "-".join(map(str, (self.checksum, *depths)))
            with suppress(Exception):  # the cache is read-only, or the network has no export
                if not directory.exists():
                    self._export(depths, directory)
                self._sessions[depths] = _open_session(directory)
        return self._sessions[depths]

    def _export(self, depths: tuple[int, ...], directory: Path) -> None:
        """Create `directory` atomically. It is empty if the export does not reproduce PyTorch."""
        import torch

        with (
            TemporaryDirectory(dir=self.cache_directory) as temporary_directory,
            _select_layers(self.model, depths) as module,
            _silence_logger("torch.onnx"),
            warnings.catch_warnings(action="ignore"),
        ):
            shape = (2, 3, 3 * self.patch_size, 5 * self.patch_size)
            inputs = np.random.default_rng(0).standard_normal(shape, np.float32)
            staging_directory = Path(temporary_directory, "export")
            staging_directory.mkdir()
            torch.onnx.export(
                module,
                (torch.tensor(inputs, device=self.model.device),),
                staging_directory / "model.onnx",
                dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),
                verbose=False,
            )
            # An export can silently fix the shape of its example, so compare on another shape.
            inputs = np.ascontiguousarray(inputs[:1].mT)
            expected = module(torch.tensor(inputs, device=self.model.device)).numpy(force=True)
            actual = _open_session(staging_directory).run(None, {"inputs": inputs})[0]
            if np.linalg.norm(actual - expected) < MAX_EXPORT_ERROR * np.linalg.norm(expected):
                staging_directory.rename(directory)
            directory.mkdir(exist_ok=True)


def load_network(name: str | os.PathLike, revision: str | None = None) -> Network:
    """Return the network in the directory or hub repository `name`.

    `revision` is a commit on the hub; the default is the cached one, or else the latest. A cached
    network makes no request.
    """
    name = os.fspath(name)
    with _LOCK:
        if os.path.isdir(name):
            name, revision = os.path.abspath(name), None
            files = {entry.name: entry.stat() for entry in os.scandir(name) if entry.is_file()}
            version = sorted(
                (key, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for key, s in files.items()
            )
        else:
            with _explain_load_errors(name):
                revision = revision or _find_directory(name, "main").name
            version = []
        key = hashlib.sha256(repr((name, revision, version)).encode()).hexdigest()[:16]
        return _make_network(name, revision, get_cache_directory() / "networks" / key)


_make_network = lru_cache(maxsize=2)(Network)


def _open_session(directory: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    return onnxruntime.InferenceSession(directory / "model.onnx", options)


def _find_directory(name: str, revision: str | None) -> Path:
    """Return the directory with the network's configuration files, fetching uncached ones."""
    if revision is None:
        return Path(name)
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    config_path = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config_path, str):
        config_path = hf_hub_download(name, "config.json", revision=revision)
    directory = Path(config_path).parent  # named after its commit
    if try_to_load_from_cache(name, "preprocessor_config.json", revision=directory.name) is None:
        with suppress(errors.RemoteEntryNotFoundError):  # the cache records its absence
            hf_hub_download(name, "preprocessor_config.json", revision=directory.name)
    return directory


@contextmanager
def _select_layers(model: Any, depths: tuple[int, ...]) -> Iterator[Any]:
    """Yield a module that runs `model` up to the largest of `depths`; output (N, L, tokens, d)."""
    import torch

    modules = model.named_modules()
    name, blocks = next(item for item in modules if isinstance(item[1], torch.nn.ModuleList))
    final_norm = model.norm if model.config.model_type == "dinov3_vit" else model.layernorm

    class SelectedLayers(torch.nn.Module):
        def forward(self, inputs: Any) -> Any:
            outputs: list[Any] = []
            with ExitStack() as hooks:
                for block in blocks:
                    hook = block.register_forward_hook(lambda *args: outputs.append(args[2]))
                    hooks.enter_context(hook)
                model(pixel_values=inputs, interpolate_pos_encoding=True)
            return torch.stack([final_norm(outputs[depth - 1]) for depth in depths], dim=1)

    module = SelectedLayers().eval()
    module.add_module("model", model)
    model.set_submodule(name, blocks[: max(depths)])
    try:
        with torch.no_grad():
            yield module
    finally:
        model.set_submodule(name, blocks)


@contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _explain_load_errors(name: str) -> Iterator[None]:
    advice = "`--method best-sift` and `--method one-class-sift` need no network."
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error}. Install the extra: pip install ".[deep]". {advice}'
        raise ModuleNotFoundError(message) from error
    except Exception as error:  # HTTP clients and weight readers raise errors of their own types
        error_type = ValueError if type(error) is ValueError else OSError
        reason = str(error).strip().rstrip(".")
        raise error_type(f"Cannot load the network {name!r}: {reason}. {advice}") from error
