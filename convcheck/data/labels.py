"""Reading label files: `name label` lines, or a table with any common delimiter."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from convcheck.errors import UsageError, counted, listing
from convcheck.files import read_text, require_readable

_Find = Callable[[str], int | None]

_DELIMITERS = "\t;,|"
_LABEL_HEADING = re.compile(r"label|class|target|category", re.IGNORECASE)
_PLAIN_LABEL_HEADING = re.compile(rf"(?:{_LABEL_HEADING.pattern})(?:s|[ _-]?(id|idx|index|name))?", re.IGNORECASE)
_LOOKS_LIKE_AN_IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|ppm|pgm)\b", re.IGNORECASE)
_NUMBER = re.compile(r"\+?\d{1,18}([.,]\d*)?(e\+?0?\d)?", re.IGNORECASE | re.ASCII)


_ABSENT = -1
"""The position of an image that is listed, but not in the folder."""


class Labels(NamedTuple):
    indices: list[int]
    classes: list[str]
    """The classes' names in the order of their indices, if they were given by name."""


def read_labels(path: Path, images: Sequence[str]) -> Labels:
    """Read the class index of each of `images`, which are relative paths. The file may list further images."""
    require_readable(path, "label file")
    rows = list(_read_rows(path, _ImageIndex(images)))
    found: dict[int, tuple[str, int]] = {}
    for line_number, image, label in rows:
        first_label, first_line = found.setdefault(image, (label, line_number))
        if first_label != label and image != _ABSENT:
            raise UsageError(
                f"{path}, line {line_number}: {images[image]} has another label on line {first_line}. Keep one."
            )
    absent = [line_number for line_number, image, _ in rows if image == _ABSENT]
    if unlabelled := [name for position, name in enumerate(images) if position not in found]:
        typo = f" Its line {absent[0]} names no image of the folder." if absent else ""
        raise UsageError(
            f"{path} has no label for {counted(len(unlabelled), 'image')}: {listing(unlabelled, 3)}.{typo} "
            "Add a line `name label` for each, or move them out of the folder."
        )
    labels = [found[position][0] for position in range(len(images))]
    if all(label.isdecimal() for label in labels):
        return Labels([int(label) for label in labels], [])
    has_numbers = any(label.isdecimal() for label in labels)
    for line_number, _, label in rows:
        if not label.isdecimal() and (has_numbers or not label[0].isalpha()):
            raise UsageError(
                f"{path}, line {line_number}: the label '{label}' is not a class index. Write a whole number from 0."
            )
    # A class that only the absent images have still takes up a number.
    classes = sorted({label for _, _, label in rows})
    require_distinct(classes, path)
    numbers = {name: number for number, name in enumerate(classes)}
    return Labels([numbers[label] for label in labels], classes)


def require_distinct(classes: Sequence[str], where: Path) -> None:
    """Two spellings of one class would shift the number of every class after it."""
    first_spellings: dict[str, str] = {}
    for name in classes:
        if (other := first_spellings.setdefault(_casefold(name), name)) != name and len(name) > 1:
            raise UsageError(f"{where} has the classes '{other}' and '{name}'. Spell them alike, or number them.")


class _ImageIndex:
    """A lookup of images by path, name or stem. It ignores case, and finds nothing for an ambiguous key."""

    def __init__(self, images: Sequence[str]) -> None:
        self._exact = {name: position for position, name in enumerate(images)}
        self._inexact: dict[str, int | None] = {}
        for position, name in enumerate(images):
            path = PurePosixPath(_casefold(name))
            for key in {str(path), path.name, path.stem, str(path.with_suffix(""))}:
                self._inexact[key] = None if key in self._inexact else position

    def find(self, text: str) -> int | None:
        """Get the position of the image that `text` names. Leading folders are dropped until a key matches."""
        if text in self._exact:
            return self._exact[text]
        parts = _casefold(text).replace("\\", "/").split("/")
        for start in range(len(parts)):
            position = self._inexact.get("/".join(parts[start:]))
            if position is not None:
                return position
        return None


def _casefold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _read_rows(path: Path, index: _ImageIndex) -> Iterator[tuple[int, int, str]]:
    """Yield each row's line number, image and label. The last line before the first row is taken as the header."""
    header = ""
    has_rows = False
    for line_number, line in enumerate(read_text(path, "label file").split("\n"), start=1):
        if not line.strip(f'{_DELIMITERS} "\xa0\x1a'):
            continue
        row = _parse_line(line, header, index.find)
        follows_header = bool(_LABEL_HEADING.search(header)) and not _LABEL_HEADING.search(line)
        if row is None and (has_rows or follows_header or _LOOKS_LIKE_AN_IMAGE.search(line)):
            row = None if _is_comment(line) else _parse_line(line, header, lambda _: _ABSENT)
            if row is None or not row[1]:
                continue
        if row is None:
            header = line
            continue
        image, label = row
        if not label:
            raise _bad_line(path, line_number, line, "does not hold exactly one label")
        has_rows = has_rows or image != _ABSENT or bool(_LOOKS_LIKE_AN_IMAGE.search(line))
        yield line_number, image, _normalize_label(label)


def _bad_line(path: Path, line_number: int, line: str, problem: str) -> UsageError:
    return UsageError(
        f"{path}, line {line_number}: '{line.strip()[:80]}' {problem}. "
        "Write `name label`, or give the table a header with a column `label`."
    )


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _normalize_label(label: str) -> str:
    """Turn a whole number such as a spreadsheet's `2.0` or NumPy's `2.0e+00` into `2`."""
    if not _NUMBER.fullmatch(label):
        return label
    number = float(label.replace(",", "."))
    return str(int(number)) if number.is_integer() else label


def _parse_line(line: str, header: str, find: _Find) -> tuple[int, str] | None:
    """Parse the line with the first way of splitting it that finds an image."""
    for cells, headings in _possible_splits(line, header):
        row = _parse_cells(cells, headings, find)
        if row is not None:
            return row
    return None


def _possible_splits(line: str, header: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each way to split the line into cells, together with the header split the same way."""
    for delimiter in _DELIMITERS:
        if delimiter in line:
            yield _split_csv(line, delimiter), _split_csv(header, delimiter)
    if not _is_comment(line):
        # The image's name may hold spaces, or the class's name may.
        yield _unquote(line.strip().rsplit(None, 1)), []
        yield _unquote(line.strip().split(None, 1)), []


def _split_csv(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(line)))  # A cell may hold a whole mask.
    reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return _unquote(next(reader, []))


def _unquote(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip("\"'“”").strip() for cell in cells]


def _parse_cells(cells: list[str], headings: list[str], find: _Find) -> tuple[int, str] | None:
    """Return the image that the cells name and its label, or None if they name no image."""
    if not cells or cells[0].startswith("#"):
        return None
    label_columns = [column for column, heading in enumerate(headings[: len(cells)]) if _LABEL_HEADING.search(heading)]
    # `label` goes before `superclass_id` or `label_confidence`.
    label_columns = [one for one in label_columns if _PLAIN_LABEL_HEADING.fullmatch(headings[one])] or label_columns
    for column in _possible_image_columns(cells, label_columns):
        image = find(cells[column])
        if image is not None:
            return image, _choose_label(cells, column, label_columns)
    return None


def _possible_image_columns(cells: list[str], label_columns: list[int]) -> list[int]:
    """List the columns that may name the image. Those with a label heading come last."""
    columns = sorted(range(len(cells)), key=lambda column: column in label_columns)
    # A label such as 3 could also be the stem of 3.png, so a cell with an image suffix rules out the others.
    for column in columns:
        if _LOOKS_LIKE_AN_IMAGE.search(cells[column]):
            return [column]
    return columns


def _choose_label(cells: list[str], image_column: int, label_columns: list[int]) -> str:
    """Choose the cell that holds the label. Return "" if there is none, or if it is ambiguous."""
    headed = [cells[column] for column in label_columns if column != image_column]
    candidates = headed or [cell for column, cell in enumerate(cells) if column != image_column and cell]
    if len(candidates) == 1:
        return candidates[0]
    numbers = [label for label in headed if _normalize_label(label).isdecimal()]
    return numbers[0] if len(numbers) == 1 else ""
