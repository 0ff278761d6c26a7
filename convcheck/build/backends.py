"""From a SPEC to a backend, with its options checked."""

import dataclasses
import typing
from typing import Any

import pydantic

from convcheck import registry
from convcheck.build.offload import Offload
from convcheck.build.spec import Spec, Value
from convcheck.errors import UsageError, listing, suggestion
from convcheck.evaluators import PlainEvaluation
from convcheck.graph.narrowing import Precision
from convcheck.plugins import Accelerator, Backend
from convcheck.results import GRAPH_CHECK
from convcheck.user_code import load_object, split_reference

PRECISION = "precision"
GRAPH_SPEC = Spec(GRAPH_CHECK, "", {})
"""The SPEC of the `graph` check. No user can type it."""


def make_backend(spec: Spec) -> Backend:
    """Construct the backend that a SPEC names. An accelerator is wrapped in `Offload`, which makes it one."""
    if spec == GRAPH_SPEC:
        return PlainEvaluation()
    plug_in = _find_class(spec.name)
    own_options = _option_types(plug_in)
    offload_options = _option_types(Offload) if issubclass(plug_in, Accelerator) else {}
    known = [*own_options, *offload_options, PRECISION]
    for key in spec.options:
        if key not in known:
            remedy = f"Its options are: {listing(known, 20)}."
            raise UsageError(f"backend '{spec.name}' has no option '{key}'.{suggestion(key, known)} {remedy}")
    engine: Backend | Accelerator = plug_in(**_arguments(spec, own_options))
    precision = precision_of(spec)
    if isinstance(engine, Accelerator):
        return Offload(engine, spec.name, **_arguments(spec, offload_options))
    if precision != "fp32" and engine.source_form:
        raise UsageError(f"'{spec.text}' is not built from the graph, so precision cannot apply. Leave one option out.")
    return engine


def precision_of(spec: Spec) -> Precision:
    """Read the option `precision`. Every backend has it, because it is a pass over the graph."""
    precision: Precision = _convert(spec, PRECISION, spec.options.get(PRECISION, "fp32"), Precision)
    return precision


def require_no_calibration(spec: Spec) -> None:
    if precision_of(spec) == "int8":
        raise UsageError(
            f"'{spec.text}' needs calibration, which only compare, bench, convert and repair do. "
            "Leave the precision out, or first convert the model --to onnx:precision=int8."
        )


def _find_class(name: str) -> Any:
    if reference := split_reference(name):
        found = load_object(*reference)
    elif name in registry.backend_names():
        found = registry.backend_class(name)
    else:
        names = registry.backend_names()
        raise UsageError(
            f"there is no backend '{name}'.{suggestion(name, names)} The backends are: {listing(names, 20)}."
        )
    if not isinstance(found, type) or not issubclass(found, Backend | Accelerator):
        raise UsageError(f"'{name}' is not a backend. Derive it from convcheck.plugins.Backend or Accelerator.")
    return found


def _option_types(plug_in: type) -> dict[str, Any]:
    """Map each of a plug-in's options, by its name in a SPEC, to its type."""
    if not dataclasses.is_dataclass(plug_in):
        return {}
    hints = typing.get_type_hints(plug_in)
    options = [field for field in dataclasses.fields(plug_in) if field.metadata.get("option", True)]
    return {field.name.replace("_", "-"): hints[field.name] for field in options}


def _arguments(spec: Spec, types: dict[str, Any]) -> dict[str, Any]:
    """Turn those of the SPEC's options that are in `types` into a constructor's keyword arguments."""
    return {
        key.replace("-", "_"): _convert(spec, key, value, types[key])
        for key, value in spec.options.items()
        if key in types
    }


def _convert(spec: Spec, key: str, value: Value, wanted: Any) -> Any:
    if value is True and wanted is not bool:
        raise UsageError(f"the option '{key}' in '{spec.text}' needs a value. Write {key}=VALUE.")
    is_list_of_one = typing.get_origin(wanted) in (tuple, list) and isinstance(value, str)
    try:
        return pydantic.TypeAdapter(wanted).validate_python([value] if is_list_of_one else value)
    except pydantic.ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input", "It", 1)
        raise UsageError(f"the option '{key}' in '{spec.text}' cannot be {value!r}. {rule}.") from error
