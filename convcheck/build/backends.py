"""From a SPEC to a backend with its options checked."""

import dataclasses
import typing
from typing import Any

import pydantic

from convcheck import registry
from convcheck.build.offload import Offload
from convcheck.build.spec import Option, Spec
from convcheck.errors import UsageError, listing, suggestion
from convcheck.evaluators import PlainEvaluation
from convcheck.graph.narrowing import Precision
from convcheck.plugins import Accelerator, Backend
from convcheck.results import GRAPH_CHECK
from convcheck.user_code import load_object, split_reference

PRECISION = "precision"
GRAPH_SPEC = Spec(GRAPH_CHECK, "", {})


def make_backend(spec: Spec) -> Backend:
    if spec == GRAPH_SPEC:
        return PlainEvaluation()
    kind = _find_class(spec.name)
    own = _options(kind)
    shared = _options(Offload) if issubclass(kind, Accelerator) else {}
    for key in spec.options:
        if key not in (known := [*own, *shared, PRECISION]):
            remedy = f"Its options are: {listing(known, 20)}."
            raise UsageError(f"backend '{spec.name}' has no option '{key}'.{suggestion(key, known)} {remedy}")
    engine = kind(**_checked(spec, own))
    if precision_of(spec) != "fp32" and getattr(engine, "source_form", None):
        raise UsageError(f"'{spec.text}' is not built from the graph, so precision cannot apply. Leave one option out.")
    return Offload(engine, spec.name, **_checked(spec, shared)) if isinstance(engine, Accelerator) else engine


def precision_of(spec: Spec) -> Precision:
    """The option that every backend has, because it is a pass over the graph."""
    precision: Precision = _convert(spec, PRECISION, spec.options.get(PRECISION, "fp32"), Precision)
    return precision


def _find_class(name: str) -> Any:
    if reference := split_reference(name):
        kind = load_object(*reference)
    elif name in (names := registry.backend_names()):
        kind = registry.backend_class(name)
    else:
        raise UsageError(
            f"there is no backend '{name}'.{suggestion(name, names)} The backends are: {listing(names, 20)}."
        )
    if not isinstance(kind, type) or not issubclass(kind, Backend | Accelerator):
        raise UsageError(f"'{name}' is not a backend. Derive it from convcheck.plugins.Backend or Accelerator.")
    return kind


def _options(kind: type) -> dict[str, Any]:
    """Each option's type, under its name in a SPEC."""
    hints = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {f.name.replace("_", "-"): hints[f.name] for f in fields if f.metadata.get("option", True)}


def _checked(spec: Spec, types: dict[str, Any]) -> dict[str, Any]:
    return {
        key.replace("-", "_"): _convert(spec, key, value, types[key])
        for key, value in spec.options.items()
        if key in types
    }


def _convert(spec: Spec, key: str, value: Option, kind: Any) -> Any:
    if value is True and kind is not bool:
        raise UsageError(f"the option '{key}' in '{spec.text}' needs a value. Write {key}=VALUE.")
    is_list = typing.get_origin(kind) in (tuple, list)
    try:
        return pydantic.TypeAdapter(kind).validate_python([value] if is_list and isinstance(value, str) else value)
    except pydantic.ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input", "It", 1)
        raise UsageError(f"the option '{key}' in '{spec.text}' cannot be {value!r}. {rule}.") from error
