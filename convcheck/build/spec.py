"""SPEC: `name[:key=value|:flag]…`, and lists of them."""

from dataclasses import dataclass
from pathlib import Path

from convcheck.errors import UsageError

Option = str | bool | list[str]


@dataclass(frozen=True)
class Spec:
    text: str
    """As typed. It is the name of the check."""
    name: str
    """A plug-in's name, or `file.py:Class`."""
    options: dict[str, Option]

    def absolute(self, folder: Path = Path()) -> str:
        """Its text, for use from another folder. That of the `graph` check is empty."""
        file, _, kind = self.name.rpartition(":")
        if not file.endswith(".py"):
            return self.text if self.name else ""
        return ":".join([f'"{(folder / file).absolute()}"', kind, *_split(self.text, ":")[2:]])

    def without(self, key: str) -> "Spec":
        text = ":".join(item for item in _split(self.text, ":") if item.partition("=")[0] != key)
        return Spec(text, self.name, {name: value for name, value in self.options.items() if name != key})


def parse_specs(text: str) -> list[Spec]:
    return [parse_spec(part.strip()) for part in _split(text, ",") if part.strip()]


def parse_spec(text: str) -> Spec:
    name, *items = _split(text, ":")
    name = name.replace('"', "")
    if name.endswith(".py") and items:
        name = f"{name}:{items.pop(0)}"
    options: dict[str, Option] = {}
    for item in items:
        key, equals, value = item.partition("=")
        if not key or key in options:
            fault = f"the option '{key}' twice" if key else "an empty option"
            raise UsageError(f"backend '{text}' has {fault}. Write name:key=value:flag.")
        values = [part.replace('"', "") for part in _split(value, "+")]
        options[key] = True if not equals else values[0] if len(values) == 1 else values
    return Spec(text, name, options)


def _split(text: str, separator: str) -> list[str]:
    """At each separator outside double quotes, which are kept."""
    parts, quoted = [""], False
    for character in text:
        quoted ^= character == '"'
        if character == separator and not quoted:
            parts.append("")
        else:
            parts[-1] += character
    if quoted:
        raise UsageError(f"backend '{text}' has a double quote that is never closed. Close it.")
    return parts
