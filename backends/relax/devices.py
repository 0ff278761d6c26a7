"""Kernels for GPUs and other devices, by TVM's own rules, and the launches that run them without its runtime."""

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend.gpu_generic import pipeline as passes
from tvm.tirx.build import codegen_build

from convcheck.errors import Unsupported
from convcheck.tensors import Tensors

# Without these, a host function is a plain list of allocations and launches on its own parameters.
_PACKING = ("tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize")
_KERNEL = 2
"""TVM's calling convention for one."""


class DeviceCode:
    def __init__(self, module: tvm.IRModule, target: tvm.target.Target) -> None:
        with target:
            steps = [*passes.library_dispatch_passes(target), *passes.legalize_passes(target)]
            steps += [relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination()]
            module = tvm.transform.Sequential(steps)(module)
        self._main = module["main"]
        kernels = {
            n: f.with_attr("global_symbol", n.name_hint)
            for n, f in module.functions_items()
            if isinstance(f, tirx.PrimFunc)
        }
        lowering, _, for_device = tirx.get_tir_pipeline("s_tir")
        with tvm.transform.PassContext(disabled_pass=_PACKING):
            self._lowered = lowering(tirx.transform.BindTarget(target)(tvm.IRModule(kernels)))
        device = tvm.IRModule(
            {n: f for n, f in self._lowered.functions_items() if f.attrs.get("calling_conv") == _KERNEL}
        )
        self.source: str = codegen_build(for_device()(device), target).inspect_source() if len(device.functions) else ""

    def launches(self) -> tuple[dict[str, Any], Tensors]:
        """As `launcher` reads them, with the constants."""
        lister = _Lister(self._lowered)
        inputs = [lister.tensor(parameter, lister.allocate(parameter.ty)) for parameter in self._main.params]
        for binding in (binding for block in self._main.body.blocks for binding in block.bindings):
            lister.places[binding.var] = lister.place(binding.value)
        result = self._main.body.body
        kinds, places = (
            (result.ty.fields, lister.place(result))
            if isinstance(result.ty, relax.TupleType)
            else ([result.ty], [lister.place(result)])
        )
        outputs = [[place, _shape(kind), str(kind.dtype)] for kind, place in zip(kinds, places, strict=True)]
        return {"bytes": lister.sizes, "inputs": inputs, "outputs": outputs, "steps": lister.steps}, lister.constants


def _shape(kind: Any) -> list[int]:
    sizes = getattr(kind.shape, "values", kind.shape)
    if sizes is None or not all(isinstance(size, tirx.IntImm) for size in sizes):
        raise Unsupported("the OpenCL launcher needs every shape to be known before it runs")
    return [size.value for size in sizes]


class _Lister:
    def __init__(self, lowered: tvm.IRModule) -> None:
        self._lowered = lowered
        self.sizes: list[int] = []
        self.steps: list[dict[str, Any]] = []
        self.constants: Tensors = {}
        self.places: dict[Any, Any] = {}

    def allocate(self, kind: Any) -> Any:
        if isinstance(kind, relax.TupleType):
            return list(map(self.allocate, kind.fields))
        self.sizes.append(
            math.prod(_shape(kind))
            * math.ceil(tvm.DataType(str(kind.dtype)).bits / 8)
            * tvm.DataType(str(kind.dtype)).lanes
        )
        return len(self.sizes) - 1

    def tensor(self, variable: Any, place: int) -> int:
        self.places[variable] = place
        return place

    def place(self, expression: Any) -> Any:
        """The number of the buffer that holds it, or a list of them."""
        if expression in self.places:
            return self.places[expression]
        if isinstance(expression, relax.Tuple):
            return list(map(self.place, expression.fields))
        if isinstance(expression, relax.TupleGetItem):
            return self.place(expression.tuple_value)[expression.index]
        if isinstance(expression, tvm.ir.GenericConst):
            self.constants[str(place := self.tensor(expression, self.allocate(expression.ty)))] = np.asarray(
                expression.value.numpy()
            )
            return place
        operator = getattr(getattr(expression, "op", None), "name", type(expression).__name__)
        if operator == "relax.reshape":
            return self.place(expression.args[0])
        if operator != "relax.call_tir":
            raise Unsupported(f"the OpenCL launcher runs only kernels, and the module has {operator}")
        given, made = self.place(expression.args[1]), self.allocate(expression.ty)
        self._launch(
            self._lowered[expression.args[0].name_hint], [*given, *(made if isinstance(made, list) else [made])]
        )
        return made

    def _launch(self, host: tirx.PrimFunc, arguments: list[int]) -> None:
        buffers = dict(zip(host.params, arguments, strict=True))

        def visit(node: Any) -> None:
            if isinstance(node, tirx.For | tirx.IfThenElse | tirx.While | tirx.BufferStore):
                raise Unsupported("the OpenCL launcher cannot run a kernel that has loops or branches on the host")
            if isinstance(node, tirx.AllocBuffer):
                buffers[node.buffer] = self.allocate(node.buffer.ty)
            elif isinstance(node, tirx.DeclBuffer):
                buffers[node.buffer] = buffers[node.data.args[0]]
            elif node.op.name == "tirx.call_ffi_kernel":
                axes = list(map(str, node.attrs.launch_params))
                name, *rest = node.args
                sizes = dict(zip(axes, map(int, rest[len(rest) - len(axes) :]), strict=True))
                local, groups = (
                    [sizes.get(f"{kind}.{axis}", 1) for axis in "xyz"] for kind in ("threadIdx", "blockIdx")
                )
                used = [buffers[argument.args[0]] for argument in rest[: len(rest) - len(axes)]]
                self.steps.append(
                    {
                        "kernel": name.value,
                        "buffers": used,
                        "local": local,
                        "global": (np.array(local) * groups).tolist(),
                    }
                )

        kinds = (
            tvm.ir.Call,
            tirx.AllocBuffer,
            tirx.DeclBuffer,
            tirx.For,
            tirx.IfThenElse,
            tirx.While,
            tirx.BufferStore,
        )
        tvm_ffi.structural_walk(host.body, (kinds, visit))
