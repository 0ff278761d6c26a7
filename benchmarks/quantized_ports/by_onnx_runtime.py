"""Ports by ONNX Runtime's quantizers. None multiplies uint8 by a whole int8, which saturates on some CPUs."""

import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from torch import nn

from convcheck import evaluators
from convcheck.graph.decisions import exposing
from convcheck.tensors import Array, Tensors

from .torch_models import Trained
from .trial import Batch, Trial

Random = np.random.Generator
_UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
_STATIC: dict[str, dict[str, Any]] = {
    "Q/DQ": {"per_channel": True, "reduce_range": True},
    "Q/DQ, unsigned": _UNSIGNED,
    "QOperator": {"quant_format": quantization.QuantFormat.QOperator, **_UNSIGNED},
}
FORMS = (*_STATIC, "dynamic", "8-bit weights", "4-bit weights")


class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: list[Tensors]) -> None:
        self._remaining = iter(samples)

    def get_next(self) -> Tensors | None:
        return next(self._remaining, None)


def export(module: nn.Module, example: Array, path: Path) -> Path:
    """Export with the tracer, which folds each BatchNorm and names each node after its module."""
    arguments = (torch.from_numpy(example),)
    torch.onnx.export(module, arguments, path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    return path


def quantize(path: Path, form: str, calibration: Array, overrides: dict[str, Any] | None = None) -> None:
    """Replace a float file by its port."""
    if form in _STATIC:
        reader = Reader([{"x": row[None]} for row in calibration])
        extra = {"TensorQuantOverrides": overrides or {}}
        quantization.quantize_static(onnx.load(path), path, reader, extra_options=extra, **_STATIC[form])
    elif form == "dynamic":
        quantization.quantize_dynamic(onnx.load(path), path, weight_type=quantization.QuantType.QUInt8)
    else:
        config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(block_size=16, bits=int(form[0]))
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(path), int(form[0]), algo_config=config)
        quantizer.process()
        onnx.save(quantizer.model.model, path)


def _nodes_of(graph: ir.Model, module: str) -> list[ir.Node]:
    def module_of(node: ir.Node) -> str:
        scopes = (node.name or "").strip("/").split("/")[:-1]
        return functools.reduce(lambda path, scope: scope if scope.startswith(path) else f"{path}.{scope}", scopes, "")

    return [node for node in graph.graph if module_of(node) == module]


def _miscalibrate(trained: Trained, path: Path, form: str, layer: tuple[str, ...], factor: float) -> None:
    graph = ir.load(path)
    result = [node for module in layer for node in _nodes_of(graph, module)]
    # A block of ResNet calls its one ReLU twice.
    last = next((node for node in result if node.op_type in ("Relu", "Clip")), result[-1])
    name = str(last.outputs[0].name)
    values = evaluators.build_plain(exposing(graph, {name})).run({"x": trained.calibration})[name]
    # The two forms look a dropped ReLU's range up under different names.
    before = last.inputs[0] if last.op_type in ("Relu", "Clip") else None
    names = [name] if before is None else [name, str(before.name)]
    limits = {"rmin": np.float32(factor * values.min()), "rmax": np.float32(factor * values.max())}
    quantize(path, form, trained.calibration, {name: [limits] for name in names})


def _mutate(module: nn.Module, layer: tuple[str, ...], fault: str, random: Random) -> bool:
    """Make a mistake before quantizing. Return False if the layer has nothing to make it in."""
    first: Any = module.get_submodule(layer[0])
    rest = [module.get_submodule(name) for name in layer[1:]]
    norm: Any = next((one for one in rest if isinstance(one, nn.BatchNorm2d)), None)
    is_spatial = isinstance(first, nn.Conv2d) and first.kernel_size[0] > 1
    with torch.no_grad():
        if fault == "epsilon" and norm is not None:
            norm.eps = float(norm.running_var.median()) / 10
        elif fault == "no bias":
            (first if norm is None else norm).bias.zero_()
        elif fault == "leaky activation" and rest and isinstance(rest[-1], nn.ReLU | nn.ReLU6):
            module.set_submodule(layer[-1], nn.LeakyReLU(0.02))
        elif fault == "reflected padding" and is_spatial:
            first.padding_mode = "reflect"
        elif fault == "transposed kernel" and is_spatial:
            first.weight.copy_(first.weight.transpose(2, 3).clone())
        elif fault == "two channels swapped":
            pair = random.choice(len(first.weight), 2, replace=False).tolist()
            first.weight[pair] = first.weight[pair[::-1]]
        else:
            return False
    return True


def _corrupt(path: Path, layer: tuple[str, ...], fault: str, random: Random) -> bool:
    """Make a mistake in the quantized file. Return False if it has no such constant for the layer."""
    graph = ir.load(path)
    values = [value for node in _nodes_of(graph, layer[0]) for value in node.inputs if value is not None]
    readers = [node for value in values if (node := value.producer()) and node.op_type == "DequantizeLinear"]
    values += [value for node in readers for value in node.inputs if value is not None]
    steps = next((value for value in values if _is_quantized_weight(value)), None)
    if steps is None:
        return False
    stem = str(steps.name).removesuffix("_quantized")
    suffix, change = _CORRUPTIONS[fault]
    target = graph.graph.initializers.get(f"{stem}{suffix}")
    if target is None or target.const_value is None:
        return False
    array = target.const_value.numpy()
    target.const_value = ir.tensor(np.asarray(change(array, random)).astype(array.dtype))
    ir.save(graph, path)
    return True


def _is_quantized_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.itemsize == 1 and len(tensor.shape) > 1


_CORRUPTIONS: dict[str, tuple[str, Callable[[Array, Random], Array]]] = {
    "weight scale 3% off": ("_scale", lambda array, _: array * 1.03),
    "zero point off by one": ("_zero_point", lambda array, _: array + 1),
    "1% of the weights zeroed": ("_quantized", lambda array, random: np.where(_some(array, random), 0, array)),
}
_MUTATIONS = (
    "epsilon",
    "no bias",
    "leaky activation",
    "reflected padding",
    "transposed kernel",
    "two channels swapped",
)


def _some(array: Array, random: Random) -> Array:
    return random.permutation(array.size).reshape(array.shape) <= array.size // 100


def _differs(module: nn.Module, trained: Trained) -> bool:
    """A mistake may have no effect, as a missing bias of attention's keys has none."""
    images = torch.from_numpy(trained.images)
    return not torch.allclose(module(images), trained.module(images), rtol=0, atol=1e-4)


def _buggy(trained: Trained, path: Path, form: str, random: Random) -> Trial:
    while True:
        layer = trained.layers[random.integers(len(trained.layers))]
        fault = str(random.choice([*_MUTATIONS, *_CORRUPTIONS]))
        module = copy.deepcopy(trained.module)
        if fault in _CORRUPTIONS or (_mutate(module, layer, fault, random) and _differs(module, trained)):
            quantize(export(module, trained.images[:1], path), form, trained.calibration)
            if fault in _MUTATIONS or _corrupt(path, layer, fault, random):
                return Trial(path, "buggy", form, fault, layer)


def _trials(trained: Trained, folder: Path, count: int, random: Random) -> Iterator[Trial]:
    def exported(name: str) -> Path:
        return export(trained.module, trained.images[:1], folder / f"{name}.onnx")

    has_matmul = any(node.op_type == "MatMul" for node in ir.load(exported("float")).graph)
    forms = FORMS[::-1] if has_matmul else FORMS[:4]  # The quantizer of weights alone takes only MatMul.
    for number in range(count):
        form = forms[number % len(forms)]
        path = exported(f"healthy{number}")
        quantize(path, form, trained.calibration)
        yield Trial(path, "healthy", form)
        yield _buggy(trained, folder / f"buggy{number}.onnx", form, random)

        form = list(_STATIC)[number % len(_STATIC)]
        layer = trained.layers[random.integers(len(trained.layers))]
        # A wider range in the place of a ReLU6 would lose its upper bound, which is a bug.
        is_bounded = isinstance(trained.module.get_submodule(layer[-1]), nn.ReLU6)
        factor = float(random.choice([1 / 8, 1 / 4] if is_bounded else [1 / 8, 1 / 4, 32, 64]))
        path = exported(f"miscalibrated{number}")
        _miscalibrate(trained, path, form, layer, factor)
        yield Trial(path, "miscalibrated", form, f"range times {factor:g}", layer)


def make_batch(trained: Trained, folder: Path, count: int, random: Random) -> Batch:
    """Make `count` ports of each kind."""
    return Batch(trained.module, trained.images, trained.labels, list(_trials(trained, folder, count, random)))
