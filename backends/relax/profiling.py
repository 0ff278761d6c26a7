"""Timing each kernel and region through the virtual machine's instrument, with the nodes that each one computes."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from convcheck.plugins import Event, Profiler
from convcheck.tensors import Tensors, spell_shape

from .machine import Machine
from .pipeline.values import Labels


def profiler_of(machine: Machine, calls: Mapping[str, Sequence[tuple[str, ...]]]) -> Profiler:
    """`calls` holds the nodes of each call of each kernel, in the order that they run."""

    def profile(inputs: Tensors, read_counters: Callable[[], dict[str, int]]) -> list[Event]:
        events: list[Event] = []
        left = {name: iter(nodes) for name, nodes in calls.items()}
        began: list[Any] = []

        def watch(_: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> int:
            if is_before and not name.startswith("vm.builtin"):
                began[:] = read_counters(), time.perf_counter()
            elif not name.startswith("vm.builtin"):
                seconds, counters = time.perf_counter() - began[1], read_counters()
                shapes = " ".join(spell_shape(tuple(x.shape)) for x in arguments if isinstance(x, tvm.runtime.Tensor))
                spent = {key: count - began[0][key] for key, count in counters.items()}
                nodes = next(left.get(name, iter(())), ())
                events.append(Event(name.removeprefix("convcheck."), began[1], seconds, shapes, nodes, spent))
            return int(relax.VMInstrumentReturnKind.NO_OP)

        machine.vm.set_instrument(watch)
        machine.resident(inputs)()
        return events

    return profile


def nodes_of_calls(before: tvm.IRModule, fused: tvm.IRModule, labels: Labels) -> dict[str, list[tuple[str, ...]]]:
    """FuseOps keeps no names, but it keeps the shape of the expression. So both modules are walked side by side."""
    old, new = _definitions(before), _definitions(fused)
    members: dict[Any, dict[str, None]] = {}
    pending: list[tuple[Any, Any, dict[Any, Any], Any]] = [
        (fused["main"].body.body, before["main"].body.body, {}, None)
    ]
    seen = set()
    while pending:
        ours, theirs, arguments, owner = pending.pop()
        if ours in arguments:
            ours, arguments, owner = arguments[ours], {}, None
        if ours in new and (ours, owner) not in seen:
            seen.add((ours, owner))
            pending.append((new[ours], theirs, arguments, ours if owner is None or not arguments else owner))
        elif isinstance(ours, relax.Call) and isinstance(ours.op, tvm.ir.GlobalVar):
            function = fused[ours.op]
            pending.append((function.body.body, theirs, dict(zip(function.params, ours.args, strict=True)), owner))
        elif theirs in old and not isinstance(ours, relax.Var):
            members.setdefault(owner, {}).update(dict.fromkeys(labels.get(theirs.name, ())))
            pending.append((ours, old[theirs], arguments, owner))
        elif type(ours) is type(theirs):
            pending += ((a, b, arguments, owner) for a, b in zip(_children(ours), _children(theirs), strict=False))
    calls: dict[str, list[tuple[str, ...]]] = {}
    for binding in _bindings(fused["main"]):
        if isinstance(call := binding.value, relax.Call):
            callee = call.op if isinstance(call.op, tvm.ir.GlobalVar) else call.args[0]
            name = getattr(callee, "name_hint", None) or getattr(callee, "global_symbol", "")
            calls.setdefault(str(name), []).append(tuple(reversed(members.get(binding.var, {}))))
    return calls


def _bindings(function: relax.Function) -> Iterator[Any]:
    return itertools.chain.from_iterable(block.bindings for block in function.body.blocks)


def _definitions(module: tvm.IRModule) -> dict[Any, Any]:
    functions = (function for function in module.functions.values() if isinstance(function, relax.Function))
    return {binding.var: binding.value for function in functions for binding in _bindings(function)}


def _children(expression: Any) -> Sequence[Any]:
    if isinstance(expression, relax.TupleGetItem):
        return [expression.tuple_value]
    return list(expression.args if isinstance(expression, relax.Call) else getattr(expression, "fields", ()))
