"""Pictures of the worst samples: the input, where it is an image, and where in an image-like output the error lies."""

import base64
import io

import numpy as np
from PIL import Image

from convcheck.judge.allowance import distance
from convcheck.judge.case import Case
from convcheck.results import Exhibit
from convcheck.tensors import Array, Tensors

_SIDE = 96
_LEAST_SIDE = 4
_MOST_CHANNELS = 4


def exhibit_of(case: Case, outputs: Tensors, name: str, z: float, index: tuple[int, ...]) -> Exhibit:
    """`index` is that of the worst element of the output `name`."""
    reference = case.reference[name]
    images = [x for x in case.sample.inputs.values() if x.ndim == 4 and len(x) and _is_image(_channels_last(x[0]))]
    row = index[0] if index and images and len(images[0]) == len(reference) else 0
    picture = _png(_channels_last(images[0][row]).astype(np.float64), is_error=False) if images else None
    difference = None
    if reference.ndim == 4:
        error = distance(outputs[name][index[0]], reference[index[0]])
        is_last = _is_channels_last(images[0][0] if images else error)
        plane = error.max(-1 if is_last else 0)
        difference = _png(plane[..., None], is_error=True) if min(plane.shape) >= _LEAST_SIDE else None
    return Exhibit(case.sample.name, name, z, picture, difference)


def _is_channels_last(array: Array) -> bool:
    return bool(array.shape[-1] <= _MOST_CHANNELS < array.shape[0])


def _channels_last(array: Array) -> Array:
    return array if _is_channels_last(array) else np.moveaxis(array, 0, -1)


def _is_image(array: Array) -> bool:
    return array.shape[-1] in (1, 3) and min(array.shape[:2]) >= _LEAST_SIDE


def _png(array: Array, is_error: bool) -> str:
    """In base64. An error is shrunk by its largest values, so that a single wrong pixel stays in sight."""
    finite = np.isfinite(array)
    low, high = 0 if is_error else array.min(initial=np.inf, where=finite), array.max(initial=-np.inf, where=finite)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((array - low) / (high - low), nan=0, posinf=1, neginf=0).clip(0, 1)
    if is_error:
        step = -(-max(shares.shape[:2]) // _SIDE)
        for axis in (0, 1):
            shares = np.maximum.reduceat(
                np.where(finite, shares, 1) if not axis else shares, range(0, shares.shape[axis], step), axis
            )
        shares = (3 * shares - np.arange(3)).clip(0, 1)  # black, red, yellow, white
    image = Image.fromarray(np.uint8(255 * np.broadcast_to(shares, (*shares.shape[:2], 3))))
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
