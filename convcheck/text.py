"""Escaping for untrusted text, such as the names in a model or a dataset."""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or forge a line."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def cell(text: str) -> str:
    """Escape text for a cell of a CSV file, so that a spreadsheet does not run it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
