"""The image loader: files, arrays and PIL images become upright sRGB pixels."""

import hashlib
import io
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, UnidentifiedImageError

from i2cdml._utils.parallel import THREAD_COUNT
from i2cdml.features import decoding

type ImageLike = str | os.PathLike | NDArray | Image.Image
type Shape = tuple[int, int]  # height and width
type Size = Callable[[int, int], Shape] | int | None

# A larger image is first reduced by an integer factor, which is fast. It stays oversampled, so
# that the result is as sharp as a single resize would be.
MAX_UNREDUCED_PIXEL_COUNT = 2_200_000
JPEG_OVERSAMPLING, REDUCE_OVERSAMPLING = 1.5, 3
MAX_SRGB_DEVIATION = 3  # mean change in 8-bit levels; variants of sRGB differ by less
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

cv2.setNumThreads(min(cv2.getNumThreads(), THREAD_COUNT))


class InvalidImageError(ValueError):
    """An image that cannot be used. The message names it and the cause."""


@dataclass(frozen=True, eq=False)
class LoadedImage:
    """An upright image. Its conversions composite it on white, and resize it to `shape`."""

    pixels: NDArray  #: from 0 to 255, shape (h, w, channels); channel 2 of 2 or 4 of 4 is alpha
    shape: Shape
    original_shape: Shape
    content_hash: str  #: of the decoded pixels, before any floating-point step

    def to_gray(self) -> NDArray[np.float32]:
        """Return the luma, from 0 to 255, shape (h, w)."""
        gray = self.pixels[..., 0].astype(np.float32)
        if self.pixels.shape[2] >= 3:
            gray *= LUMA_WEIGHTS[0]
            gray += self.pixels[..., 1] * LUMA_WEIGHTS[1]
            gray += self.pixels[..., 2] * LUMA_WEIGHTS[2]
        return self._composite_and_resize(gray, white=255)

    def to_rgb(self) -> NDArray[np.float32]:
        """Return red, green and blue, from 0 to 1, shape (h, w, 3)."""
        channels = (0, 1, 2) if self.pixels.shape[2] >= 3 else (0,)
        planes = (self.pixels[..., channel].astype(np.float32) / 255 for channel in channels)
        resized = [self._composite_and_resize(plane, white=1) for plane in planes]
        return np.dstack(resized * (3 // len(resized)))

    def to_uint8(self) -> NDArray:
        """Return red, green and blue as bytes, shape (h, w, 3)."""
        if self.pixels.dtype == np.uint8 and self.pixels.shape[2] in (1, 3):
            resized = resize_image(self.pixels, self.shape)
            return resized if resized.ndim == 3 else cv2.cvtColor(resized, cv2.COLOR_GRAY2RGB)
        return (255 * self.to_rgb()).round().astype(np.uint8)

    def _composite_and_resize(self, plane: NDArray, white: int) -> NDArray[np.float32]:
        if self.pixels.shape[2] in (2, 4):
            plane += (white - plane) * (1 - self.pixels[..., -1] / np.float32(255))
        return resize_image(plane, self.shape)


def load_image(image: ImageLike, size: Size = None) -> LoadedImage:
    """Load a path, array or PIL image, or raise `InvalidImageError`.

    `size` is a limit on the longer side, or a function from the upright height and width to the
    target shape. None keeps the original shape.
    """
    try:
        if isinstance(image, str | os.PathLike):
            if not stat.S_ISREG(os.stat(image).st_mode):  # opening a named pipe would block
                raise OSError("it is not a regular file")
            with open(image, "rb") as file:
                return _convert_to_srgb(decoding.decode_file(file), size)
        if not isinstance(image, Image.Image):
            return _convert_to_srgb(decoding.DecodedImage(np.asarray(image)), size)
        stream = getattr(image, "fp", None)
        if stream and getattr(image, "tile", None) and image.format in decoding.PILLOW_FORMATS:
            return _convert_to_srgb(decoding.decode_file(stream, image.tell()), size)  # unloaded
        image.load()  # otherwise `draft` could reduce the caller's image
        return _convert_to_srgb(decoding.convert_pil_image(image), size)
    except Exception as error:  # decoders raise errors of every type
        raise make_image_error(image, error) from error


def make_image_error(image: ImageLike, cause: Exception) -> InvalidImageError:
    """Return an error that names `image` and explains `cause`."""
    reason = getattr(cause, "strerror", None) or str(cause).strip() or type(cause).__name__
    if isinstance(cause, Image.DecompressionBombError | Image.DecompressionBombWarning):
        reason = f"it has more than {decoding.MAX_PIXEL_COUNT // 10**6} megapixels. Reduce it"
    elif isinstance(cause, MemoryError):
        reason = "it is too large for the available memory. Reduce it"
    elif isinstance(cause, UnidentifiedImageError):
        reason = "it is empty, damaged or in an unsupported format. Convert it to JPEG or PNG"
    if isinstance(image, str | os.PathLike):
        name = os.fspath(image)
    elif isinstance(image, Image.Image):
        name = str(getattr(image, "filename", "")) or f"A PIL image of size {image.size}"
    else:
        name = f"An array of shape {getattr(image, 'shape', 'unknown')}"
    return InvalidImageError(f"{name} cannot be read: {reason.rstrip('.')}.")


def resize_image(pixels: NDArray, shape: Shape) -> NDArray:
    """Resize to `shape`: average along an axis that shrinks, interpolate along one that grows."""
    height, width = map(min, pixels.shape, shape)
    reduced = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return cv2.resize(reduced, shape[::-1], interpolation=cv2.INTER_LINEAR)


def _convert_to_srgb(decoded: decoding.DecodedImage, size: Size) -> LoadedImage:
    """Reduce first, so that the color conversion and the rotation are cheap."""
    source = decoded.pixels
    source = source if isinstance(source, Image.Image) else _validate_array(source)
    height, width = source.size[::-1] if isinstance(source, Image.Image) else source.shape[:2]
    is_transposed = decoded.orientation in (5, 6, 7, 8)
    original_shape = (width, height) if is_transposed else (height, width)
    shape = size(*original_shape) if callable(size) else _limit_shape(original_shape, size)
    if height * width > MAX_UNREDUCED_PIXEL_COUNT:
        height, width = shape[::-1] if is_transposed else shape

    if isinstance(source, Image.Image):
        source.draft(None, (int(JPEG_OVERSAMPLING * width), int(JPEG_OVERSAMPLING * height)))
        mode = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(source.mode, "RGB")
        if source.has_transparency_data:
            is_gray = source.mode == "La" or (source.mode == "LA" and decoded.icc_profile)
            mode = "LA" if is_gray else "RGBA"
        source = source if source.mode == mode else source.convert(mode)
    content_hash = _hash_pixels(_orient(np.asarray(source), decoded.orientation))

    if isinstance(source, np.ndarray):
        source = _scale_to_bytes(source, (height, width))
        if decoded.icc_profile:
            source = Image.fromarray(cv2.convertScaleAbs(source))
    if isinstance(source, Image.Image):
        factor = min(source.height // height, source.width // width) // REDUCE_OVERSAMPLING
        source = source.reduce(factor) if factor > 1 else source
        source = _apply_profile(source, decoded.icc_profile)
    pixels = _orient(np.asarray(source), decoded.orientation)
    return LoadedImage(
        pixels=pixels, shape=shape, original_shape=original_shape, content_hash=content_hash
    )


def _validate_array(pixels: NDArray) -> NDArray | Image.Image:
    """Return 8-bit pixels as a PIL image, and others with shape (h, w, channels)."""
    is_numeric = pixels.size and pixels.dtype.kind in "buif"
    if not is_numeric or pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4:
        raise ValueError("it is not an image of numbers, of shape (h, w) or (h, w, 3)")
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype == bool else pixels)
    if pixels.dtype != np.uint8:
        return pixels
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _limit_shape(shape: Shape, max_side: int | None) -> Shape:
    longer_side = max(shape)
    limit = min(max_side or longer_side, longer_side)
    height, width = (max(1, round(side * limit / longer_side)) for side in shape)
    return height, width


def _orient(pixels: NDArray, orientation: int) -> NDArray:
    """Apply an EXIF `orientation`, and return a contiguous array of shape (h, w, channels)."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    return np.ascontiguousarray(np.atleast_3d(pixels), pixels.dtype.newbyteorder("<"))


def _hash_pixels(pixels: NDArray) -> str:
    digest = hashlib.sha256(f"{pixels.dtype.str}{pixels.shape}".encode())
    digest.update(pixels.data)
    return digest.hexdigest()[:24]


def _scale_to_bytes(pixels: NDArray, shape: Shape) -> NDArray[np.float32]:
    """Clip `pixels` to their range as 0 to 255, composite them on white, and resize to `shape`."""
    has_alpha = pixels.shape[2] in (2, 4)
    colors = pixels[..., :-1] if has_alpha else pixels
    black, white = decoding.estimate_value_range(colors)
    if has_alpha:
        opaque = decoding.estimate_value_range(pixels[..., -1])[1]
        alpha = np.nan_to_num(np.divide(pixels[..., -1], opaque, dtype=np.float32)).clip(0, 1)
    planes = []
    for values in np.moveaxis(colors, 2, 0):  # one channel at a time bounds the memory
        with np.errstate(over="ignore"):  # only values that are clipped overflow
            plane = np.subtract(values, black, dtype=np.float32, order="C")
            plane *= np.float32(255 / (white - black))
        plane.clip(0, 255, out=plane)
        if not np.isfinite(values).all():
            _fill_missing_pixels(plane, ~np.isfinite(values))
        if has_alpha:
            plane = 255 - alpha * (255 - plane)
        planes.append(resize_image(plane, shape))
    return np.dstack(planes)


def _fill_missing_pixels(plane: NDArray, is_missing: NDArray) -> None:
    """Set each missing pixel of `plane` to the mean of its valid neighbors."""
    plane[is_missing] = 0
    valid_fractions = cv2.blur((~is_missing).astype(np.float32), (3, 3))[is_missing]
    if not valid_fractions.all():
        raise ValueError("a region has no data, only NaN or infinity. Crop it or fill it in")
    plane[is_missing] = cv2.blur(plane, (3, 3))[is_missing] / valid_fractions


def _apply_profile(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Convert an L, LA, RGB, RGBA or CMYK `image` to sRGB."""
    mode = image.mode.removesuffix("A")
    transform = _build_transform(icc_profile, mode) if icc_profile else None
    if transform is None:
        return image.convert("RGB") if mode == "CMYK" else image
    converted = transform.apply(image.convert(mode))
    if image.mode != mode:
        converted.putalpha(image.getchannel("A"))
    return converted


@lru_cache(maxsize=8)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if it would change nothing."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:  # like a viewer, ignore a damaged or unsuitable profile
        return None
    chart = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return None if np.abs(change).mean() < MAX_SRGB_DEVIATION else transform
