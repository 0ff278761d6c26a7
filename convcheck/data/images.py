"""Folders of images: one folder for each class, or any layout with a label file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from convcheck.config import Images
from convcheck.data.batching import Batches, Batching
from convcheck.data.columns import Column
from convcheck.data.fitting import Fitter
from convcheck.data.labels import read_labels
from convcheck.data.preprocessing import plan_preprocessing
from convcheck.data.sample import Dataset
from convcheck.errors import UsageError, brief, counted, listing
from convcheck.tensors import Array, TensorSpec

_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
)
_LABEL_FILE = re.compile(r"(.*label.*|val|test|annotations?)\.(txt|csv|tsv)", re.IGNORECASE)


def holds_images(folder: Path) -> bool:
    return any(map(_is_image, _files(folder)))


def read_images(folder: Path, options: Images, likely: TensorSpec, fitter: Fitter, batching: Batching) -> Dataset:
    """`likely` is the model's input, with a shape even where the model does not demand one."""
    files = list(_files(folder))
    names = [name for name in files if _is_image(name)]
    label_file = options.labels or _label_file(folder, files)
    labels, classes = read_labels(label_file, names) if label_file else _labels_from_folders(folder, names)
    preprocessing = plan_preprocessing(options, likely)
    strays = [name for name in files if not _is_image(name) and folder / name != label_file]
    notes = [f"images: {preprocessing}"]
    notes += [f"labels from {label_file or 'the names of the folders'}"] * bool(labels)
    notes += [f"classes are numbered in this order: {listing(classes)}"] * bool(classes)
    notes += [f"skipped {counted(len(strays), 'file')} that are not images: {listing(strays, 3)}"] * bool(strays)
    fitter.notes.update(dict.fromkeys(notes))

    def load(position: int) -> Array:
        try:
            return preprocessing.apply(folder / names[position])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            which = f"{folder / names[position]}, image {position} of the folder"
            raise UsageError(f"cannot read {which} ({brief(error)}). Replace or remove it.") from error

    def rows(start: int, stop: int) -> Array:
        return np.stack([load(position) for position in range(start, stop)])

    inputs = fitter.positions(1, "an image")
    table = {
        str(inputs[0]): Column(
            (len(names), *preprocessing.shape), np.dtype(np.float32), rows, lambda: rows(0, len(names))
        )
    }
    table |= {"labels": Column.of(np.array(labels))} if labels else {}
    batches = Batches(table, str(folder), fitter, batching, row_names=names)
    return Dataset(batches.__iter__, f"{counted(len(names), 'image')} in {folder}", batches.count, notes=fitter.notes)


def _files(folder: Path) -> Iterator[str]:
    """Relative paths, sorted as torchvision's ImageFolder sorts them. Hidden folders are not entered."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(files))


def _is_image(name: str) -> bool:
    """macOS leaves a hidden `._name.jpg` beside each image that it copies."""
    path = Path(name)
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")


def _label_file(folder: Path, files: list[str]) -> Path | None:
    found = [name for name in files if "/" not in name and _LABEL_FILE.fullmatch(name) and not name.startswith(".")]
    if (
        all("/" in name for name in files if _is_image(name))
        and len({name.split("/")[0] for name in files if _is_image(name)}) > 1
    ):
        return None  # Beside class folders, such a file usually lists the classes' names.
    if len(found) > 1:
        raise UsageError(f"{folder} has several label files ({listing(found)}). Choose one with --labels.")
    return folder / found[0] if found else None


def _labels_from_folders(folder: Path, names: list[str]) -> tuple[list[int], list[str]]:
    owners = [name.partition("/")[0] for name in names if "/" in name]
    if not owners:
        return [], []
    if len(owners) < len(names):
        loose = next(name for name in names if "/" not in name)
        raise UsageError(f"{folder} has class folders, and {loose} lies outside them. Move it, or give --labels.")
    if all(owner.isdecimal() for owner in owners):  # Sorted as text, 10 would come before 2.
        return [int(owner) for owner in owners], []
    # An empty folder still takes its number.
    classes = sorted(e.name for e in folder.iterdir() if e.is_dir() and not e.name.startswith((".", "__MACOSX")))
    numbers = {name: number for number, name in enumerate(classes)}
    return ([numbers[owner] for owner in owners], classes) if len(classes) > 1 else ([], [])
