"""Label files as people save them: `name label` lines, or a table with any usual delimiter."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from convcheck.errors import UsageError, counted, listing
from convcheck.files import read_text, require_readable

_DELIMITERS = "\t;,|"
_LABEL_TITLES = re.compile(r"label|class|target|category", re.IGNORECASE)
_LOOKS_LIKE_AN_IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|ppm|pgm)\b", re.IGNORECASE)
_NUMBER = re.compile(r"\+?\d{1,18}([.,]\d*)?(e\+?0?\d)?", re.IGNORECASE | re.ASCII)


def read_labels(path: Path, images: Sequence[str]) -> tuple[list[int], list[str]]:
    """The class of each of `images`, which are relative paths, and the classes' names if the file gave names."""
    require_readable(path, "label file")
    found: dict[int, tuple[str, int]] = {}
    for number, image, label in _rows(path, _Index(images)):
        earlier, line = found.setdefault(image, (label, number))
        if earlier != label:
            raise UsageError(f"{path}, line {number}: {images[image]} has another label on line {line}. Keep one.")
    if unlabelled := [name for position, name in enumerate(images) if position not in found]:
        raise UsageError(
            f"{path} has no label for {counted(len(unlabelled), 'image')}: {listing(unlabelled, 3)}. "
            "Add a line `name label` for each, or move them out of the folder."
        )
    labels = [found[position][0] for position in range(len(images))]
    if all(label.isdecimal() for label in labels):
        return [int(label) for label in labels], []
    has_numbers = any(label.isdecimal() for label in labels)
    for label, number in found.values():
        if not label.isdecimal() and (has_numbers or not label[0].isalpha()):
            raise UsageError(
                f"{path}, line {number}: the label '{label}' is not a class index. Write a whole number from 0."
            )
    classes = {name: index for index, name in enumerate(sorted(set(labels)))}
    return [classes[label] for label in labels], list(classes)


class _Index:
    """Finds an image by its path, its name or its stem, in any case, unless that is ambiguous."""

    def __init__(self, images: Sequence[str]) -> None:
        self._exact = {name: position for position, name in enumerate(images)}
        self._loose: dict[str, int | None] = {}
        for position, name in enumerate(images):
            path = PurePosixPath(_folded(name))
            for key in {str(path), path.name, path.stem, str(path.with_suffix(""))}:
                self._loose[key] = None if key in self._loose else position

    def find(self, text: str) -> int | None:
        if text in self._exact:
            return self._exact[text]
        parts = _folded(text).replace("\\", "/").split("/")
        tails = (self._loose.get("/".join(parts[start:])) for start in range(len(parts)))
        return next((position for position in tails if position is not None), None)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _rows(path: Path, index: _Index) -> Iterator[tuple[int, int, str]]:
    """Each row's line number, image and label. Whatever precedes the first row is a title or the header."""
    header, begun = "", False
    for number, line in enumerate(read_text(path, "label file").split("\n"), start=1):
        if not line.strip(f'{_DELIMITERS} "\xa0\x1a'):
            continue
        parsed = next(filter(None, (_parse(cells, titles, index) for cells, titles in _readings(line, header))), None)
        if parsed is None and (line.lstrip().startswith("#") or not (begun or _LOOKS_LIKE_AN_IMAGE.search(line))):
            header = header if begun else line
            continue
        if parsed is None or not parsed[1]:
            fault = "names no image of the folder" if parsed is None else "does not hold exactly one label"
            raise UsageError(
                f"{path}, line {number}: '{line.strip()[:80]}' {fault}. "
                "Write `name label`, or give the table a header with a column `label`."
            )
        begun = True
        yield number, parsed[0], _plain(parsed[1])


def _plain(label: str) -> str:
    """`2` for the `2.0` of a spreadsheet and the `2.0e+00` of NumPy."""
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None
    return str(int(number)) if number is not None and number.is_integer() else label


def _readings(line: str, header: str) -> Iterator[tuple[list[str], list[str]]]:
    """The ways to cut the line into cells, each with the header cut the same way."""

    def clean(cells: Sequence[str]) -> list[str]:
        return [cell.strip().strip("\"'“”").strip() for cell in cells]

    for delimiter in (delimiter for delimiter in _DELIMITERS if delimiter in line):
        cells, titles = (
            next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), []) for text in (line, header)
        )
        yield clean(cells), clean(titles)
    if not line.lstrip().startswith("#"):
        yield clean(line.strip().rsplit(None, 1)), []  # A name may hold spaces, and so may a class.
        yield clean(line.strip().split(None, 1)), []


def _parse(cells: list[str], titles: list[str], index: _Index) -> tuple[int, str] | None:
    """The image, and its label or "" if that cannot be told."""
    columns = [column for column, title in enumerate(titles[: len(cells)]) if _LABEL_TITLES.search(title)]
    # A label such as 3 could also be the name of 3.png, so a cell with a suffix comes first.
    order = sorted(range(len(cells)), key=lambda c: (not _LOOKS_LIKE_AN_IMAGE.search(cells[c]), c in columns))
    for column in order[: 1 if cells and _LOOKS_LIKE_AN_IMAGE.search(cells[order[0]]) else None]:
        if (image := index.find(cells[column])) is not None and not cells[0].startswith("#"):
            others = [cell for c, cell in enumerate(cells) if c != column and cell]
            titled = [cells[c] for c in columns if c != column]
            labels = titled or others
            numeric = [label for label in titled if _plain(label).isdecimal()]
            return image, labels[0] if len(labels) == 1 else numeric[0] if len(numeric) == 1 else ""
    return None
