"""From an image file to a model's input."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convcheck.config import Images
from convcheck.errors import UsageError
from convcheck.tensors import Array, TensorSpec, is_float, show_shape, spell_shape

_USUAL_SIDE = 224

_MOST_PIXELS = 1 << 27
_LONGEST_RATIO = 1000


@dataclass(frozen=True)
class _Preset:
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    white: float = 1.0
    """The value of a full pixel, before mean and std."""
    kept: float = 1.0
    """The share of the shorter side that the crop keeps."""
    channels: str = "rgb"
    resample: Image.Resampling = Image.Resampling.BILINEAR


_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_PRESETS = {
    "imagenet": _Preset(*_IMAGENET, kept=0.875),
    "inception": _Preset((0.5,), (0.5,), kept=0.875),
    "clip": _Preset(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711), resample=Image.Resampling.BICUBIC
    ),
    "caffe": _Preset((103.939, 116.779, 123.68), white=255, kept=0.875, channels="bgr"),
    "unit": _Preset(),
    "raw": _Preset(white=255),
}


@dataclass(frozen=True)
class Preprocessing:
    resize: tuple[int, ...]
    """The shorter side, or height and width."""
    crop: tuple[int, int]
    channels: str
    layout: str
    white: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: Image.Resampling

    @property
    def shape(self) -> tuple[int, ...]:
        depth = 1 if self.channels == "grey" else 3
        return (depth, *self.crop) if self.layout == "nchw" else (*self.crop, depth)

    def __str__(self) -> str:
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return (
            f"resize {spell_shape(self.resize)}, crop {spell_shape(self.crop)}, {self.channels} from 0 to "
            f"{self.white:g}, mean {mean}, std {std}, {self.layout}"
        )

    def apply(self, path: Path) -> Array:
        """The steps and their rounding are torchvision's, after the rotation that EXIF asks for."""
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as opened,
        ):
            if opened.width * opened.height > _MOST_PIXELS or max(opened.size) > _LONGEST_RATIO * min(opened.size):
                raise UsageError(
                    f"image {path} is {opened.width:,} by {opened.height:,} pixels, and the limit is {_MOST_PIXELS:,} "
                    f"pixels, with sides of at most {_LONGEST_RATIO:,} to 1. Scale it down, or take it out."
                )
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            image = image.convert("RGBA") if image.mode == "P" else image
            image = image.convert("L" if self.channels == "grey" else "RGB")
        shorter = min(image.size)
        size = self.resize[::-1] if len(self.resize) == 2 else [self.resize[0] * side // shorter for side in image.size]
        image = image.resize((size[0], size[1]), self.resample)
        left, top = round((image.width - self.crop[1]) / 2), round((image.height - self.crop[0]) / 2)
        pixels: Array = np.atleast_3d(
            np.asarray(image.crop((left, top, left + self.crop[1], top + self.crop[0])), np.float32)
        )
        pixels = (pixels[..., ::-1] if self.channels == "bgr" else pixels) / np.float32(255 / self.white)
        pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return np.asarray(np.moveaxis(pixels, -1, 0) if self.layout == "nchw" else pixels)


def plan_preprocessing(options: Images, spec: TensorSpec) -> Preprocessing:
    """What `options` leaves open follows from the model's input."""
    if spec.shape is None or len(spec.shape) not in (3, 4):
        raise UsageError(
            f"input '{spec.name}' has shape {show_shape(spec.shape)}, which is not an image's. Give arrays as --data."
        )
    dims = spec.shape[-3:]
    layout = options.layout or ("nhwc" if dims[2] in (1, 3) and dims[0] not in (1, 3) else "nchw")
    depth, height, width = dims if layout == "nchw" else (dims[2], *dims[:2])
    wants_bytes = spec.dtype is not None and not is_float(np.dtype(spec.dtype))
    in_pixel_units = max((*(options.mean or ()), *(options.std or ()), 0)) > 2
    explicit = _PRESETS["raw" if wants_bytes or in_pixel_units else "unit"]
    is_plain_rgb = depth != 1 and options.channels in (None, "rgb") and explicit.white == 1
    default = _Preset(*_IMAGENET) if is_plain_rgb and not (options.mean or options.std) else explicit
    preset = _PRESETS[options.preset] if options.preset else default
    channels = (options.channels or ("grey" if depth == 1 else preset.channels)).replace("gray", "grey")
    own = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    stretched = options.resize if options.resize and len(options.resize) == 2 else None
    size = options.crop or stretched or own or options.resize or (_USUAL_SIDE,)
    crop = (size[0], size[-1])
    resize = options.resize or ((math.floor(crop[0] / preset.kept),) if crop[0] == crop[1] else crop)
    if resize[0] < crop[0] or resize[-1] < crop[1]:
        raise UsageError(
            f"--resize {spell_shape(resize)} is smaller than the crop of {spell_shape(crop)}. Make it larger."
        )
    order = slice(None, None, -1 if {channels, preset.channels} == {"rgb", "bgr"} else 1)
    mean, std = options.mean or preset.mean[order], options.std or preset.std[order]
    if not {len(mean), len(std)} <= {1, 1 if channels == "grey" else 3}:
        raise UsageError(
            f"{channels} images cannot take {len(mean)} means and {len(std)} stds. "
            "Give --mean and --std one value, or one for each channel."
        )
    return Preprocessing(resize, crop, channels, layout, preset.white, mean, std, preset.resample)
