"""Preprocessing an image file into a model's input."""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convcheck.config import Images
from convcheck.errors import UsageError
from convcheck.tensors import Array, Dim, TensorSpec, is_float, show_shape, spell_shape

_DEFAULT_SIDE = 224
_MAX_PIXELS = 1 << 27
_MAX_ASPECT_RATIO = 1000


@dataclass(frozen=True)
class _Preset:
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    white: float = 1.0
    """The value of a white pixel, before mean and std are applied."""
    crop_fraction: float = 1.0
    """The fraction of the shorter side that the crop keeps."""
    channels: str = "rgb"
    resample: Image.Resampling = Image.Resampling.BILINEAR


_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_PRESETS = {
    "imagenet": _Preset(_IMAGENET_MEAN, _IMAGENET_STD, crop_fraction=0.875),
    "inception": _Preset((0.5,), (0.5,), crop_fraction=0.875),
    "clip": _Preset(
        (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711), resample=Image.Resampling.BICUBIC
    ),
    "caffe": _Preset((103.939, 116.779, 123.68), white=255, crop_fraction=0.875, channels="bgr"),
    "unit": _Preset(),
    "raw": _Preset(white=255),
}


@dataclass(frozen=True)
class Preprocessing:
    """The steps that turn an image into an array."""

    resize: tuple[int, ...]
    """The shorter side, or height and width."""
    crop: tuple[int, int]
    """Height and width."""
    channels: str
    layout: str
    white: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: Image.Resampling

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one preprocessed image."""
        depth = 1 if self.channels == "grey" else 3
        return (depth, *self.crop) if self.layout == "nchw" else (*self.crop, depth)

    def __str__(self) -> str:
        mean = ",".join(f"{number:g}" for number in self.mean)
        std = ",".join(f"{number:g}" for number in self.std)
        return (
            f"resize {spell_shape(self.resize)}, crop {spell_shape(self.crop)}, {self.channels} from 0 to "
            f"{self.white:g}, mean {mean}, std {std}, {self.layout}"
        )

    def apply(self, path: Path) -> Array:
        """Load and preprocess one image. After the EXIF rotation, the steps and their rounding match torchvision's."""
        image = _load_image(path, "L" if self.channels == "grey" else "RGB")
        image = self._crop_centre(self._resize(image))
        pixels: Array = np.atleast_3d(np.asarray(image, np.float32))
        if self.channels == "bgr":
            pixels = pixels[..., ::-1]
        pixels = pixels / np.float32(255 / self.white)
        pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        if self.layout == "nchw":
            pixels = np.moveaxis(pixels, -1, 0)
        return pixels

    def _resize(self, image: Image.Image) -> Image.Image:
        if len(self.resize) == 2:
            height, width = self.resize
        else:
            shorter = min(image.size)
            height = self.resize[0] * image.height // shorter
            width = self.resize[0] * image.width // shorter
        return image.resize((width, height), self.resample)

    def _crop_centre(self, image: Image.Image) -> Image.Image:
        height, width = self.crop
        left = round((image.width - width) / 2)
        top = round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))


def _load_image(path: Path, mode: str) -> Image.Image:
    """Load an image in one of Pillow's modes, rotated as its EXIF data says."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), Image.open(path) as opened:
        if opened.width * opened.height > _MAX_PIXELS or max(opened.size) > _MAX_ASPECT_RATIO * min(opened.size):
            raise UsageError(
                f"image {path} is {opened.width:,} by {opened.height:,} pixels, and the limit is {_MAX_PIXELS:,} "
                f"pixels, with an aspect ratio of at most {_MAX_ASPECT_RATIO:,} to 1. Scale it down, or remove it."
            )
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert(mode)


def plan_preprocessing(options: Images, spec: TensorSpec) -> Preprocessing:
    """Choose the preprocessing steps. Whatever `options` leaves open is inferred from the model's input."""
    if spec.shape is None or len(spec.shape) not in (3, 4):
        raise UsageError(
            f"input '{spec.name}' has shape {show_shape(spec.shape)}, which is not an image's. Give arrays as --data."
        )
    dims = spec.shape[-3:]
    looks_like_nhwc = dims[2] in (1, 3) and dims[0] not in (1, 3)
    layout = options.layout or ("nhwc" if looks_like_nhwc else "nchw")
    if layout == "nchw":
        depth, height, width = dims
    else:
        height, width, depth = dims

    preset = _choose_preset(options, spec, depth)
    channels = _choose_channels(options, preset, depth)
    crop = _choose_crop(options, height, width)
    resize = _choose_resize(options, preset, crop)
    mean, std = _choose_normalization(options, preset, channels)
    return Preprocessing(resize, crop, channels, layout, preset.white, mean, std, preset.resample)


def _choose_preset(options: Images, spec: TensorSpec, depth: Dim) -> _Preset:
    if options.preset:
        return _PRESETS[options.preset]
    statistics = [*(options.mean or ()), *(options.std or ())]
    takes_integers = spec.dtype is not None and not is_float(np.dtype(spec.dtype))
    in_pixel_units = any(number > 2 for number in statistics)
    if takes_integers or in_pixel_units:
        return _PRESETS["raw"]
    is_rgb = depth != 1 and options.channels in (None, "rgb")
    if is_rgb and not statistics:
        return _Preset(_IMAGENET_MEAN, _IMAGENET_STD)
    return _PRESETS["unit"]


def _choose_channels(options: Images, preset: _Preset, depth: Dim) -> str:
    if options.channels:
        return options.channels.replace("gray", "grey")
    return "grey" if depth == 1 else preset.channels


def _choose_crop(options: Images, height: Dim, width: Dim) -> tuple[int, int]:
    if options.crop:
        size = options.crop
    elif options.resize and len(options.resize) == 2:
        size = options.resize
    elif isinstance(height, int) and isinstance(width, int):
        size = (height, width)
    else:
        size = options.resize or (_DEFAULT_SIDE,)
    return size[0], size[-1]


def _choose_resize(options: Images, preset: _Preset, crop: tuple[int, int]) -> tuple[int, ...]:
    height, width = crop
    if options.resize:
        resize = options.resize
    elif height == width:
        resize = (math.floor(height / preset.crop_fraction),)
    else:
        resize = crop
    if resize[0] < height or resize[-1] < width:
        raise UsageError(
            f"--resize {spell_shape(resize)} is smaller than the crop of {spell_shape(crop)}. Make it larger."
        )
    return resize


def _choose_normalization(
    options: Images, preset: _Preset, channels: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the std, in the order of `channels`."""
    if {channels, preset.channels} == {"rgb", "bgr"}:
        preset = replace(preset, mean=preset.mean[::-1], std=preset.std[::-1])
    mean = options.mean or preset.mean
    std = options.std or preset.std
    depth = 1 if channels == "grey" else 3
    if len(mean) not in (1, depth) or len(std) not in (1, depth):
        raise UsageError(
            f"{channels} images cannot take {len(mean)} means and {len(std)} stds. "
            "Give --mean and --std one value, or one for each channel."
        )
    return mean, std
