"""Writing a network as a Python file, with a line for each layer. That line ends with the layer's name."""

import math
from collections.abc import Mapping, Sequence

from hand_written.networks import Layer, Network

_TORCH_FUNCTIONS = {
    "leaky": "F.leaky_relu({x}, {slope})",
    "gelu_tanh": "F.gelu({x}, approximate='tanh')",
    "tanh": "torch.tanh({x})",
    "sigmoid": "torch.sigmoid({x})",
}
_KERAS_FUNCTIONS = {
    "leaky": "L.LeakyReLU({slope}, name={name!r})({x})",
    "gelu_tanh": "keras.activations.gelu({x}, approximate=True)",
    "relu6": "L.ReLU(6.0, name={name!r})({x})",
    "hardswish": "L.Activation('hard_silu', name={name!r})({x})",
}
_HEAD = (
    "from pathlib import Path\n\nimport numpy as np\n{imports}\nW = np.load(Path(__file__).with_name('weights.npz'))\n"
)


def in_torch(network: Network, layers: Sequence[Layer], names: Mapping[str, str]) -> str:
    """The model takes images channels-first, and sequences with their features last."""
    modules, calls, loads = [], [], []
    for layer in layers:
        name = names[layer.name]
        module, call = _torch_layer(layer, f"self.{name}")
        modules += [f"        self.{name} = {module}"] if module else []
        calls.append(f"        {layer.name} = {call}  # {layer.name}")
        for key, value in _torch_weights(layer, network).items():
            loads.append(f"    net.{name}.{key}.data.copy_(torch.tensor(np.array({value})))")
    *sides, channels = network.input_shape
    shape = (2, channels, *sides) if len(sides) == 2 else (2, *network.input_shape)
    example = f"torch.randint(40, {shape})" if network.is_tokens else f"torch.randn{shape}"
    lines = [_HEAD.format(imports="import torch\nimport torch.nn.functional as F\nfrom torch import nn\n")]
    lines += ["class Net(nn.Module):", "    def __init__(self):", "        super().__init__()", *modules, ""]
    lines += ["    def forward(self, x):", *calls, f"        return {layers[-1].name}", ""]
    lines += ["def build():", "    torch.manual_seed(0)", "    net = Net().eval()", *loads]
    return "\n".join([*lines, f"    return net, ({example},)", ""])


def in_keras(network: Network, layers: Sequence[Layer], names: Mapping[str, str]) -> str:
    lines = [_HEAD.format(imports="import keras\nfrom keras import layers as L, ops\n"), "def build():"]
    dtype = "int32" if network.is_tokens else "float32"
    lines += ["    keras.utils.set_random_seed(0)", f"    x = keras.Input({network.input_shape}, dtype={dtype!r})"]
    lines += [f"    {layer.name} = {_keras_layer(layer, names[layer.name])}  # {layer.name}" for layer in layers]
    lines.append(f"    model = keras.Model(x, {layers[-1].name})")
    for layer in layers:
        if weights := _weights(layer):
            lines.append(f"    model.get_layer({names[layer.name]!r}).set_weights([{', '.join(weights)}])")
    return "\n".join([*lines, "    return model", ""])


def _weights(layer: Layer) -> list[str]:
    """Write the expression of each weight in Keras's layout, with the layer's mistake in loading."""
    owner = layer.settings.get("weights_of", layer.name)
    weights = [f"W['{owner}_{number}']" for number in range(len(layer.weights))]
    loading = layer.settings.get("loading")
    if loading == "transposed":
        weights[0] += ".swapaxes(0, 1)"
    elif loading == "swapped":
        weights[:2] = weights[1::-1]
    elif loading == "gates":
        order = (0, 2, 1, 3) if layer.settings["cell"] == "LSTM" else (1, 0, 2)
        weights = [_with_gates(weight, order) for weight in weights]
    return [] if loading == "none" else weights


def _with_gates(weight: str, order: tuple[int, ...]) -> str:
    return f"np.concatenate([np.split({weight}, {len(order)}, -1)[n] for n in {order}], -1)"


def _padding(layer: Layer) -> list[tuple[int, int]]:
    kernel, stride = layer.settings["kernel"], layer.settings["stride"]
    totals = [max((math.ceil(side / stride) - 1) * stride + kernel - side, 0) for side in layer.input_shape[:-1]]
    if layer.settings.get("is_symmetric"):
        totals = [kernel - 1 for _ in totals]
    return [(total // 2, total - total // 2) for total in totals]


def _torch_layer(layer: Layer, module: str) -> tuple[str, str]:
    """Write a layer's constructor, if it has one, and its call."""
    x, *others = layer.inputs
    settings, features, rank = layer.settings, layer.input_shape[-1], len(layer.input_shape) - 1
    along_time = f"{module}({{}}).transpose(1, 2)" if rank == 1 else f"{module}({{}})"
    channels_first = f"{x}.transpose(1, 2)" if rank == 1 else x
    match layer.kind:
        case "conv":
            padding, width = _padding(layer), layer.weights[1][0]
            is_even = all(before == after for before, after in padding)
            arguments = f"{features}, {width}, {settings['kernel']}, {settings['stride']}, {padding[0][0] * is_even}"
            padded = channels_first if is_even else f"F.pad({channels_first}, {sum(padding[::-1], ())})"
            groups = features if settings["depthwise"] else 1
            return f"nn.Conv{rank}d({arguments}, groups={groups})", along_time.format(padded)
        case "dense":
            return f"nn.Linear{layer.weights[0]}", f"{module}({x})"
        case "batch_norm":
            return f"nn.BatchNorm{rank}d({features}, eps={settings['epsilon']})", along_time.format(channels_first)
        case "layer_norm":
            return f"nn.LayerNorm({features}, eps={settings['epsilon']})", f"{module}({x})"
        case "embedding":
            return f"nn.Embedding{layer.weights[0]}", f"{module}({x})"
        case "recurrent":
            return f"nn.{settings['cell']}({features}, {layer.weights[1][0]}, batch_first=True)", f"{module}({x})[0]"
        case "activation":
            return "", _TORCH_FUNCTIONS.get(settings["function"], "F.{function}({x})").format(x=x, **settings)
        case "pool":
            return "", f"F.{'max' if settings['statistic'] == 'max' else 'avg'}_pool2d({x}, 2)"
        case "global_pool":
            return "", f"{x}.{'amax' if settings['statistic'] == 'max' else 'mean'}({(2, 3) if rank == 2 else 1})"
        case "upsample":
            return "", f"F.interpolate({x}, scale_factor=2, mode={settings['mode']!r})"
        case "scores":
            query, key = (f"{name}.unflatten(2, ({settings['heads']}, -1)).transpose(1, 2)" for name in layer.inputs)
            return "", f"{query} @ {key}.transpose(2, 3) * {settings['scale']}"
        case "attend":
            value = f"{others[0]}.unflatten(2, ({settings['heads']}, -1)).transpose(1, 2)"
            return "", f"({x} @ {value}).transpose(1, 2).flatten(2)"
    calls = {
        "flatten": f"{x}.flatten(1)",
        "softmax": f"{x}.softmax({settings.get('axis', -1)})",
        "sum": " + ".join(layer.inputs),
        "gate": " * ".join(layer.inputs) + "[:, :, None, None]",
        "concat": f"torch.cat([{', '.join(layer.inputs)}], 1)",
        "nothing": x,
    }
    return "", calls[layer.kind]


def _torch_weights(layer: Layer, network: Network) -> dict[str, str]:
    weights = _weights(layer)
    if not weights:
        return {}
    keys = ["weight", "bias", "running_mean", "running_var"]
    if layer.kind == "conv":
        rank = len(layer.input_shape) - 1
        channels = (rank, rank + 1) if layer.settings["depthwise"] else (rank + 1, rank)
        weights[0] += f".transpose{(*channels, *range(rank))}"
    elif layer.kind == "dense":
        flatten = next((one for one in network.layers if (one.kind, (one.name,)) == ("flatten", layer.inputs)), None)
        if flatten and layer.settings.get("loading") != "other flatten":
            weights[0] += f".reshape{(*flatten.input_shape, -1)}.transpose(2, 0, 1, 3).reshape{layer.weights[0]}"
        weights[0] += ".T"
    elif layer.kind == "recurrent":
        keys = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
        is_lstm = layer.settings["cell"] == "LSTM"
        kernel, recurrent, bias = weights if is_lstm else (_with_gates(weight, (1, 0, 2)) for weight in weights)
        weights = [
            f"{kernel}.T",
            f"{recurrent}.T",
            *([bias, f"0 * {bias}"] if is_lstm else [f"{bias}[0]", f"{bias}[1]"]),
        ]
    return dict(zip(keys, weights, strict=False))


def _keras_layer(layer: Layer, name: str) -> str:
    x, *others = layer.inputs
    settings, rank = layer.settings, len(layer.input_shape) - 1
    named = f"name={name!r}"
    statistic = "Max" if settings.get("statistic") == "max" else "Average"
    match layer.kind:
        case "conv":
            kind = "DepthwiseConv2D(" if settings["depthwise"] else f"Conv{rank}D({layer.weights[1][0]}, "
            if settings.get("is_symmetric"):
                padded = f"L.ZeroPadding2D({settings['kernel'] // 2})({x})"
                return f"L.{kind}{settings['kernel']}, {settings['stride']}, {named})({padded})"
            return f"L.{kind}{settings['kernel']}, {settings['stride']}, 'same', {named})({x})"
        case "dense":
            return f"L.Dense({layer.weights[0][1]}, {named})({x})"
        case "batch_norm" | "layer_norm":
            return f"L.{layer.kind[:5].title()}Normalization(epsilon={settings['epsilon']}, {named})({x})"
        case "embedding":
            return f"L.Embedding({layer.weights[0][0]}, {layer.weights[0][1]}, {named})({x})"
        case "recurrent":
            return f"L.{settings['cell']}({layer.weights[1][0]}, return_sequences=True, {named})({x})"
        case "activation":
            form = _KERAS_FUNCTIONS.get(settings["function"], "L.Activation({function!r}, name={name!r})({x})")
            return form.format(x=x, name=name, **settings)
        case "upsample":
            return f"L.UpSampling2D(interpolation={settings['mode']!r}, {named})({x})"
        case "scores":
            split = f"L.Reshape(({layer.input_shape[0]}, {settings['heads']}, -1))"
            return f"ops.einsum('bthd,bshd->bhts', {split}({x}), {split}({others[0]})) * {settings['scale']}"
        case "attend":
            value = f"L.Reshape(({layer.input_shape[0]}, {settings['heads']}, -1))({others[0]})"
            return f"L.Reshape({layer.input_shape})(ops.einsum('bhts,bshd->bthd', {x}, {value}))"
        case "gate":
            return f"{x} * L.Reshape((1, 1, -1))({others[0]})"
    calls = {
        "pool": f"L.{statistic}Pooling2D(2, {named})({x})",
        "global_pool": f"L.Global{statistic}Pooling{rank}D({named})({x})",
        "flatten": f"L.Flatten({named})({x})",
        "softmax": f"L.Softmax({settings.get('axis', -1)}, {named})({x})",
        "sum": " + ".join(layer.inputs),
        "concat": f"L.Concatenate({named})([{', '.join(layer.inputs)}])",
        "nothing": x,
    }
    return calls[layer.kind]
