"""Kernels for GPUs and other devices, under TVM's own schedules, and a plan to launch them without TVM's runtime."""

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend.gpu_generic import pipeline as passes

from convcheck.errors import Unsupported
from convcheck.tensors import Tensors

from . import private_tvm

# Without these passes, a host function stays a plain list of allocations and launches on its own parameters.
_DISABLED_PASSES = ("tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize")
_UNSUPPORTED_ON_HOST = (tirx.For, tirx.IfThenElse, tirx.While, tirx.BufferStore)


class DeviceCode:
    """A module lowered for a device. `source` is the code of its kernels, in the device's language."""

    def __init__(self, module: tvm.IRModule, target: tvm.target.Target) -> None:
        with target:
            steps = [
                *passes.library_dispatch_passes(target),
                *passes.legalize_passes(target),
                relax.transform.RewriteDataflowReshape(),
                relax.transform.DeadCodeElimination(),
            ]
            module = tvm.transform.Sequential(steps)(module)
        self._main = module["main"]

        functions = {}
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                functions[name] = function.with_attr("global_symbol", name.name_hint)
        lowering, _, finalize_device = tirx.get_tir_pipeline("s_tir")
        with tvm.transform.PassContext(disabled_pass=_DISABLED_PASSES):
            self._lowered = lowering(tirx.transform.BindTarget(target)(tvm.IRModule(functions)))

        kernels = {name: function for name, function in self._lowered.functions_items() if _is_kernel(function)}
        self.source = ""
        if kernels:
            self.source = private_tvm.generate_source(finalize_device()(tvm.IRModule(kernels)), target)

    def plan_launches(self) -> tuple[dict[str, Any], Tensors]:
        """Return the plan that `launcher` reads, and the constants by buffer number."""
        planner = _LaunchPlanner(self._lowered)
        inputs = [planner.allocate_for(parameter) for parameter in self._main.params]
        for block in self._main.body.blocks:
            for binding in block.bindings:
                planner.buffers[binding.var] = planner.evaluate(binding.value)

        result = self._main.body.body
        if isinstance(result.ty, relax.TupleType):
            results = list(zip(planner.evaluate(result), result.ty.fields, strict=True))
        else:
            results = [(planner.evaluate(result), result.ty)]
        outputs = [[buffer, _static_shape(tensor_type), str(tensor_type.dtype)] for buffer, tensor_type in results]
        plan = {"bytes": planner.buffer_sizes, "inputs": inputs, "outputs": outputs, "steps": planner.steps}
        return plan, planner.constants


def _is_kernel(function: tirx.PrimFunc) -> bool:
    return bool(function.attrs.get("calling_conv") == tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH.value)


def _static_shape(tensor_type: Any) -> list[int]:
    sizes = getattr(tensor_type.shape, "values", tensor_type.shape)
    if sizes is None or not all(isinstance(size, tirx.IntImm) for size in sizes):
        raise Unsupported("the OpenCL launcher needs every shape to be known before it runs")
    return [size.value for size in sizes]


class _LaunchPlanner:
    """An interpreter for `main` that records allocations and kernel launches instead of executing them.

    A tensor is represented by the number of its buffer, and a tuple by a list.
    """

    def __init__(self, lowered: tvm.IRModule) -> None:
        self._lowered = lowered
        self.buffer_sizes: list[int] = []
        self.steps: list[dict[str, Any]] = []
        self.constants: Tensors = {}
        self.buffers: dict[Any, Any] = {}
        """The buffer of each variable and constant."""

    def allocate_for(self, expression: Any) -> Any:
        """Allocate the buffer that holds a parameter or a constant."""
        self.buffers[expression] = self._allocate(expression.ty)
        return self.buffers[expression]

    def evaluate(self, expression: Any) -> Any:
        """Record the launches that compute an expression, and return its buffer."""
        if expression in self.buffers:
            return self.buffers[expression]
        if isinstance(expression, relax.Tuple):
            return [self.evaluate(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return self.evaluate(expression.tuple_value)[expression.index]
        if isinstance(expression, tvm.ir.GenericConst):
            buffer = self.allocate_for(expression)
            self.constants[str(buffer)] = np.asarray(expression.value.numpy())
            return buffer
        operator = getattr(expression, "op", None)
        operator_name = getattr(operator, "name", type(expression).__name__)
        if operator_name == "relax.reshape":
            return self.evaluate(expression.args[0])
        if operator_name != "relax.call_tir":
            raise Unsupported(f"the OpenCL launcher runs only kernels, and the module has {operator_name}")
        inputs = self.evaluate(expression.args[1])
        result = self._allocate(expression.ty)
        outputs = result if isinstance(result, list) else [result]
        self._record_host_function(self._lowered[expression.args[0].name_hint], [*inputs, *outputs])
        return result

    def _allocate(self, value_type: Any) -> Any:
        if isinstance(value_type, relax.TupleType):
            return [self._allocate(field) for field in value_type.fields]
        elements = math.prod(_static_shape(value_type))
        dtype = tvm.DataType(str(value_type.dtype))
        self.buffer_sizes.append(elements * math.ceil(dtype.bits / 8) * dtype.lanes)
        return len(self.buffer_sizes) - 1

    def _record_host_function(self, function: tirx.PrimFunc, arguments: list[int]) -> None:
        buffers = dict(zip(function.params, arguments, strict=True))

        def visit(node: Any) -> None:
            if isinstance(node, _UNSUPPORTED_ON_HOST):
                raise Unsupported("the OpenCL launcher cannot run a kernel that has loops or branches on the host")
            if isinstance(node, tirx.AllocBuffer):
                buffers[node.buffer] = self._allocate(node.buffer.ty)
            elif isinstance(node, tirx.DeclBuffer):
                buffers[node.buffer] = buffers[node.data.args[0]]
            elif node.op.name == "tirx.call_ffi_kernel":
                self.steps.append(_launch_step(node, buffers))

        node_types = (tvm.ir.Call, tirx.AllocBuffer, tirx.DeclBuffer, *_UNSUPPORTED_ON_HOST)
        tvm_ffi.structural_walk(function.body, (node_types, visit))


def _launch_step(call: tvm.ir.Call, buffers: dict[Any, int]) -> dict[str, Any]:
    """Describe a kernel launch. The call's arguments are the kernel's name, its buffers, and its launch extents."""
    axes = [str(axis) for axis in call.attrs.launch_params]
    name, *arguments = call.args
    buffer_count = len(arguments) - len(axes)
    extents = dict(zip(axes, map(int, arguments[buffer_count:]), strict=True))
    threads = [extents.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
    blocks = [extents.get(f"blockIdx.{axis}", 1) for axis in "xyz"]
    return {
        "kernel": name.value,
        "buffers": [buffers[argument.args[0]] for argument in arguments[:buffer_count]],
        "local": threads,
        "global": np.multiply(threads, blocks).tolist(),
    }
