"""A reader for a saved report.json, and the file's JSON Schema."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic

from convcheck.errors import UsageError
from convcheck.files import read_text, require_readable
from convcheck.results import SCHEMA, UNSAVED, Report


def read_report(location: str | os.PathLike[str]) -> Report:
    """Read and validate a saved report. `location` is a report.json or its folder."""
    path = Path(location)
    if path.is_dir():
        path = path / "report.json"
    require_readable(path, "report")
    try:
        document = json.loads(read_text(path, "report"))
        if document["schema"] != SCHEMA:
            raise UsageError(
                f"{path} has schema {document['schema']!r}, and this convcheck reads {SCHEMA}. Upgrade convcheck."
            )
        fields = {key: value for key, value in document.items() if key not in UNSAVED}
        report: Report = pydantic.TypeAdapter(Report).validate_python(fields | {"folder": str(path.parent)})
    except UsageError:
        raise
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise UsageError(f"{path} is damaged ('{field}': {first_error['msg']}). Run again.") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a convcheck report, or is damaged. Give a report.json.") from error
    if not report.checks or report.verdict != document.get("verdict"):
        raise UsageError(f"{path} is damaged: its verdict does not follow from its checks. Run again.")
    return report


def json_schema() -> dict[str, Any]:
    """Generate the JSON Schema of report.json."""
    schema = pydantic.TypeAdapter(Report).json_schema()
    # `Report.to_json` adds these keys to the fields of the dataclass.
    header = {
        "schema": {"const": SCHEMA},
        "verdict": {"enum": ["pass", "fail", "incomplete"]},
        "reference_metrics": {"type": "object", "additionalProperties": {"type": "number"}},
    }
    fields = {key: value for key, value in schema["properties"].items() if key not in UNSAVED}
    schema["properties"] = header | fields
    schema["required"] = ["schema", "verdict", *schema["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
