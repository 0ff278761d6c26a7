"""report.json: reading one back, and its JSON Schema."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic

from convcheck.errors import UsageError
from convcheck.files import read_text, require_readable
from convcheck.results import SCHEMA, UNSAVED, Report


def read_report(location: str | os.PathLike[str]) -> Report:
    """`location` is the file or its folder."""
    path = Path(location, "report.json") if Path(location).is_dir() else Path(location)
    require_readable(path, "report")
    try:
        document = json.loads(read_text(path, "report"))
        if document["schema"] != SCHEMA:
            raise UsageError(
                f"{path} has schema {document['schema']!r}, and this convcheck reads {SCHEMA}. Upgrade convcheck."
            )
        known = {key: value for key, value in document.items() if key not in UNSAVED}
        report: Report = pydantic.TypeAdapter(Report).validate_python(known | {"folder": str(path.parent)})
    except UsageError:
        raise
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(
            f"{path} is damaged ('{'.'.join(map(str, fault['loc']))}': {fault['msg']}). Run again."
        ) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a report of convcheck's, or is damaged. Give a report.json.") from error
    if not report.checks or report.verdict != document.get("verdict"):
        raise UsageError(f"{path} is damaged: its verdict does not follow from its checks. Run again.")
    return report


def json_schema() -> dict[str, Any]:
    schema = pydantic.TypeAdapter(Report).json_schema()
    own = {
        "schema": {"const": SCHEMA},
        "verdict": {"enum": ["pass", "fail", "incomplete"]},
        "reference_metrics": {"type": "object", "additionalProperties": {"type": "number"}},
    }
    schema["properties"] = own | {key: value for key, value in schema["properties"].items() if key not in UNSAVED}
    schema["required"] = ["schema", "verdict", *schema["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
