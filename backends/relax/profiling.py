"""Timing each kernel and region with the virtual machine's instrument hook, and mapping each to its graph nodes."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from convcheck.plugins import Event, Profiler
from convcheck.tensors import Tensors, spell_shape

from .machine import Machine
from .pipeline import in_place
from .pipeline.values import Label, Labels
from .regions import FUNCTION_PREFIX


def make_profiler(machine: Machine, call_nodes: Mapping[str, Sequence[Label]]) -> Profiler:
    """Make a profiler for a loaded program. `call_nodes` is the result of `nodes_of_calls`."""

    def profile(inputs: Tensors, read_counters: Callable[[], dict[str, int]]) -> list[Event]:
        events: list[Event] = []
        remaining_calls = {name: iter(nodes) for name, nodes in call_nodes.items()}
        start_time = 0.0
        start_counters: dict[str, int] = {}

        def instrument(_: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> int:
            nonlocal start_time, start_counters
            if name.startswith("vm.builtin"):
                return int(relax.VMInstrumentReturnKind.NO_OP)
            if is_before:
                start_counters = read_counters()
                start_time = time.perf_counter()
            else:
                seconds = time.perf_counter() - start_time
                counters = {key: count - start_counters[key] for key, count in read_counters().items()}
                shapes = " ".join(spell_shape(tuple(x.shape)) for x in arguments if isinstance(x, tvm.runtime.Tensor))
                name = name.partition(in_place.SUFFIX)[0]
                nodes = next(remaining_calls[name], ()) if name in remaining_calls else ()
                events.append(Event(name.removeprefix(FUNCTION_PREFIX), start_time, seconds, shapes, nodes, counters))
            return int(relax.VMInstrumentReturnKind.NO_OP)

        machine.vm.set_instrument(instrument)
        machine.resident(inputs)()
        return events

    return profile


def nodes_of_calls(unfused: tvm.IRModule, fused: tvm.IRModule, labels: Labels) -> dict[str, list[Label]]:
    """Find the graph nodes that each call in `fused` computes. Return them by kernel name, in the order of the calls.

    `labels` gives the nodes of the variables in `unfused`.
    """
    nodes = _nodes_of_variables(unfused, fused, labels)
    calls: dict[str, list[Label]] = {}
    for binding in _bindings(fused["main"]):
        call = binding.value
        if isinstance(call, relax.Call):
            callee = call.op if isinstance(call.op, tvm.ir.GlobalVar) else call.args[0]
            name = getattr(callee, "name_hint", None) or getattr(callee, "global_symbol", "")
            calls.setdefault(str(name), []).append(nodes.get(binding.var, ()))
    return calls


def _nodes_of_variables(unfused: tvm.IRModule, fused: tvm.IRModule, labels: Labels) -> dict[Any, Label]:
    """Find the graph nodes that each variable of the fused `main` computes.

    FuseOps drops the names of variables but keeps the structure of the expression. So this walks both modules side by
    side, backwards from their results.
    """
    unfused_definitions = _definitions(unfused)
    fused_definitions = _definitions(fused)
    nodes: dict[Any, list[str]] = {}
    seen = set()
    # An entry has an expression of `fused`, its counterpart in `unfused`, the arguments of the fused function that it
    # is in (none in `main`), and its owner: the variable of the fused `main` that it helps to compute.
    stack: list[tuple[Any, Any, dict[Any, Any], Any]] = [(fused["main"].body.body, unfused["main"].body.body, {}, None)]
    while stack:
        expression, counterpart, arguments, owner = stack.pop()
        if expression in arguments:  # A parameter leads back out to `main`.
            expression = arguments[expression]
            arguments = {}
            owner = None
        if expression in fused_definitions and (expression, owner) not in seen:
            seen.add((expression, owner))
            if owner is None or not arguments:
                owner = expression
            stack.append((fused_definitions[expression], counterpart, arguments, owner))
        elif isinstance(expression, relax.Call) and isinstance(expression.op, tvm.ir.GlobalVar):
            function = fused[expression.op]
            arguments = dict(zip(function.params, expression.args, strict=True))
            stack.append((function.body.body, counterpart, arguments, owner))
        elif counterpart in unfused_definitions and not isinstance(expression, relax.Var):
            nodes.setdefault(owner, []).extend(labels.get(counterpart.name, ()))
            stack.append((expression, unfused_definitions[counterpart], arguments, owner))
        elif type(expression) is type(counterpart):
            for child, counterpart_child in zip(_children(expression), _children(counterpart), strict=False):
                stack.append((child, counterpart_child, arguments, owner))
    return {owner: tuple(reversed(dict.fromkeys(ids))) for owner, ids in nodes.items()}


def _bindings(function: relax.Function) -> Iterator[Any]:
    return itertools.chain.from_iterable(block.bindings for block in function.body.blocks)


def _definitions(module: tvm.IRModule) -> dict[Any, Any]:
    """Map each variable in the module's Relax functions to the expression that is bound to it."""
    functions = (function for function in module.functions.values() if isinstance(function, relax.Function))
    return {binding.var: binding.value for function in functions for binding in _bindings(function)}


def _children(expression: Any) -> Sequence[Any]:
    if isinstance(expression, relax.TupleGetItem):
        return [expression.tuple_value]
    if isinstance(expression, relax.Call):
        return list(expression.args)
    return list(getattr(expression, "fields", ()))
