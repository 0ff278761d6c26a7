"""Thumbnails of the worst samples: the input image, and a heat map of the error in an image-like output."""

import base64
import io
import math

import numpy as np
from PIL import Image

from convcheck.envelopes.allowance import distance
from convcheck.judge.case import Case
from convcheck.results import Exhibit
from convcheck.tensors import Array, Tensors

_MAX_EXHIBITS = 3
_THUMBNAIL_SIDE = 96
_MIN_IMAGE_SIDE = 4
_MAX_CHANNELS = 4


def with_exhibit(
    exhibits: list[Exhibit], case: Case, outputs: Tensors, name: str, z: float, index: tuple[int, ...]
) -> list[Exhibit]:
    """Add an exhibit of a sample if it is among the worst so far."""
    if not z or (len(exhibits) == _MAX_EXHIBITS and z <= (exhibits[-1].z or 0)):
        return exhibits
    extended = [*exhibits, _exhibit_of(case, outputs, name, z, index)]
    return sorted(extended, key=lambda exhibit: -(exhibit.z or 0))[:_MAX_EXHIBITS]


def _exhibit_of(case: Case, outputs: Tensors, name: str, z: float, index: tuple[int, ...]) -> Exhibit:
    """Draw the thumbnails for the batch row that holds `index`, the worst element of the output `name`."""
    reference = case.reference[name]
    images = next((array for array in case.sample.inputs.values() if _is_image_batch(array)), None)
    picture = None
    if images is not None:
        row = index[0] if index and len(images) == len(reference) else 0
        picture = _image_png(_to_hwc(images[row]).astype(np.float64))
    heat_map = None
    if reference.ndim == 4:
        error = distance(outputs[name][index[0]], reference[index[0]])
        is_hwc = _is_hwc(error if images is None else images[0])
        plane = error.max(-1 if is_hwc else 0)
        if min(plane.shape) >= _MIN_IMAGE_SIDE:
            heat_map = _heat_map_png(plane[..., None])
    return Exhibit(case.sample.name, name, z, picture, heat_map)


def _is_hwc(image: Array) -> bool:
    return bool(image.shape[-1] <= _MAX_CHANNELS < image.shape[0])


def _to_hwc(image: Array) -> Array:
    return image if _is_hwc(image) else np.moveaxis(image, 0, -1)


def _is_image_batch(array: Array) -> bool:
    if array.ndim != 4 or not len(array):
        return False
    height, width, channels = _to_hwc(array[0]).shape
    return bool(channels in (1, 3) and min(height, width) >= _MIN_IMAGE_SIDE)


def _image_png(image: Array) -> str:
    darkest = image.min(initial=np.inf, where=np.isfinite(image))
    return _encode_png(_normalize(image, darkest))


def _heat_map_png(error: Array) -> str:
    """Draw the error in black, red, yellow and white. Shrink by max pooling, so that one wrong pixel stays visible."""
    levels = np.where(np.isfinite(error), _normalize(error, 0), 1)
    step = math.ceil(max(levels.shape[:2]) / _THUMBNAIL_SIDE)
    for axis in (0, 1):
        levels = np.maximum.reduceat(levels, range(0, levels.shape[axis], step), axis)
    return _encode_png((3 * levels - np.arange(3)).clip(0, 1))


def _normalize(array: Array, low: float) -> Array:
    """Map the range from `low` to the largest finite value onto 0 to 1."""
    high = array.max(initial=-np.inf, where=np.isfinite(array))
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num((array - low) / (high - low), nan=0, posinf=1, neginf=0).clip(0, 1))


def _encode_png(pixels: Array) -> str:
    """Encode HWC pixels from 0 to 1 as a PNG thumbnail in base64."""
    image = Image.fromarray(np.uint8(255 * np.broadcast_to(pixels, (*pixels.shape[:2], 3))))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
