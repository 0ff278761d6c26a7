"""Convolutions, pools and resizing, each with other algorithms for it."""

import functools
import itertools

import numpy as np

from convcheck.tensors import Array

from .writer import Block, Form, Random, Writer, along_channels, pick, weights


def convolution(random: Random, x: Array) -> Block | None:
    if x.ndim != 4:
        return None
    channels, side = x.shape[1:3]
    size = pick(random, 1, 3, 3, 3, 5)
    groups = pick(random, 1, 1, 1, channels)
    stride = pick(random, 1, 1, 2) if side >= 8 else 1
    filters = channels if groups > 1 else pick(random, 4, 8, 16, 32)
    weight = weights(random, (filters, channels // groups, size, size), channels // groups * size * size, x)
    bias = random.normal(0, pick(random, 0.0, 0.3), filters).astype(np.float32)
    attributes = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": groups}
    scale, shift, mean = np.asarray(random.normal([[1], [0], [0]], 0.25, (3, filters)), np.float32)
    variance = np.asarray(random.uniform(0.5, 2, filters), np.float32)
    has_norm = random.random() < 0.5

    def normalized(form: Form) -> Form:
        if not has_norm:
            return form
        return lambda w, v: w("BatchNormalization", form(w, v), scale, shift, mean, variance, epsilon=1e-5)

    def biased(form: Form) -> Form:
        return normalized(lambda w, v: w("Add", form(w, v), along_channels(bias, x)))

    def folded(w: Writer, v: str) -> str:
        factor = scale / np.sqrt(variance + np.float32(1e-5))
        return w("Conv", v, weight * factor[:, None, None, None], (bias - mean) * factor + shift, **attributes)

    def by_channel(w: Writer, v: str) -> str:
        parts = [(w.slice(v, 1, start, start + 2), weight[:, start : start + 2]) for start in range(0, channels, 2)]
        return w.add_up([w("Conv", part, kernel, **attributes) for part, kernel in reversed(parts)])

    forms = {"plain": normalized(lambda w, v: w("Conv", v, weight, bias, **attributes))}
    if has_norm:
        forms["BatchNorm folded"] = folded
    if groups == 1:
        forms["channels reordered"] = biased(by_channel)
    if groups == 1 and stride == 1:
        forms["im2col"] = biased(functools.partial(_im2col, weight, x.shape))
    if groups == 1 and stride == 1 and size > 1:
        forms["FFT"] = biased(functools.partial(_by_fft, weight, x.shape))
    for tile in (2, 4):
        if (groups, stride, size, side % tile) == (1, 1, 3, 0):
            forms[f"Winograd F({tile}, 3)"] = biased(functools.partial(_winograd, tile, weight, x.shape))
    return Block("Conv", forms)


def _padded(w: Writer, v: str, before: int, after: int) -> str:
    return w("Pad", v, [0, 0, before, before, 0, 0, after, after])


def _im2col(weight: Array, shape: tuple[int, ...], w: Writer, v: str) -> str:
    filters, _, size, _ = weight.shape
    batch, _, side, _ = shape
    v = _padded(w, v, size // 2, size // 2)
    offsets = itertools.product(range(size), repeat=2)
    patches = w("Concat", *(w("Slice", v, [i, j], [i + side, j + side], [2, 3]) for i, j in offsets), axis=1)
    matrix = weight.transpose(0, 2, 3, 1).reshape(filters, -1)
    product = w("MatMul", matrix, w("Reshape", patches, [batch, -1, side * side]))
    return w("Reshape", product, [batch, filters, side, side])


def _by_fft(weight: Array, shape: tuple[int, ...], w: Writer, v: str) -> str:
    size = weight.shape[-1]
    side = shape[-1]
    length = 1 << (side + size - 2).bit_length()
    spectrum = w("Unsqueeze", _padded(w, v, size // 2, length - side - size // 2), [-1])
    for axis in (2, 3):
        spectrum = w("DFT", spectrum, "", np.int64(axis))
    kernel = np.fft.fft2(weight.astype(np.float64), (length, length)).conj()
    # For each frequency, the product of complex numbers and the sum over the channels are one real matrix.
    matrices = np.array([[kernel.real, kernel.imag], [-kernel.imag, kernel.real]]).transpose(4, 5, 3, 0, 2, 1)
    rows = w("Reshape", w("Transpose", spectrum, perm=[2, 3, 0, 1, 4]), [length, length, shape[0], -1])
    product = w("MatMul", rows, matrices.reshape(length, length, 2 * shape[1], -1))
    result = w("Transpose", w("Reshape", product, [length, length, shape[0], -1, 2]), perm=[2, 3, 0, 1, 4])
    for axis in (2, 3):
        result = w("DFT", result, "", np.int64(axis), inverse=1)
    return w("Squeeze", w("Slice", result, [0, 0, 0], [side, side, 1], [2, 3, 4]), [4])


def _toom_cook(tile: int) -> tuple[Array, Array, Array]:
    """Derive the transforms of the data, the kernel and the result for F(tile, 3), from the usual points."""
    points = np.array([0.0, 1, -1, 2, -2][: tile + 1])

    def evaluation(degree: int) -> Array:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    data = np.linalg.inv(evaluation(tile + 2)).T
    sizes = np.abs(np.where(np.abs(data) > 1e-9, data, np.inf)).min(1, keepdims=True)
    return (data / sizes).round(9), evaluation(3) * sizes, evaluation(tile).T


def _winograd(tile: int, weight: Array, shape: tuple[int, ...], w: Writer, v: str) -> str:
    batch, channels, side, _ = shape
    count = side // tile
    span = tile + 2
    data, kernel, result = _toom_cook(tile)
    positions = (np.arange(count)[:, None] * tile + np.arange(span)).astype(np.int64)
    tiles = w("Gather", w("Gather", _padded(w, v, 1, 1), positions, axis=3), positions, axis=2)
    tiles = w("MatMul", w("MatMul", data, w("Transpose", tiles, perm=[0, 2, 4, 1, 3, 5])), data.T)
    rows = w("Transpose", w("Reshape", tiles, [-1, channels, span * span]), perm=[2, 0, 1])
    transformed = (kernel @ weight @ kernel.T).reshape(len(weight), channels, -1).transpose(2, 1, 0)
    sums = w("Transpose", w("MatMul", rows, transformed), perm=[1, 2, 0])
    tiles = w("MatMul", w("MatMul", result, w("Reshape", sums, [batch, count, count, -1, span, span])), result.T)
    return w("Reshape", w("Transpose", tiles, perm=[0, 3, 1, 4, 2, 5]), [batch, -1, side, side])


def transposed_convolution(random: Random, x: Array) -> Block | None:
    if x.ndim != 4 or x.shape[-1] > 8:
        return None
    channels = x.shape[1]
    weight = weights(random, (channels, 4, 2, 2), channels, x)
    pointwise = weight.reshape(channels, -1).T[..., None, None]
    forms: dict[str, Form] = {
        "plain": lambda w, v: w("ConvTranspose", v, weight, strides=[2, 2]),
        "pixel shuffle": lambda w, v: w("DepthToSpace", w("Conv", v, pointwise), blocksize=2, mode="CRD"),
    }
    return Block("ConvTranspose", forms)


def pool(random: Random, x: Array) -> Block | None:
    if x.ndim != 4 or x.shape[-1] < 4 or x.shape[-1] % 2:
        return None
    channels, side = x.shape[1:3]

    def corners(w: Writer, v: str) -> list[str]:
        return [w("Slice", v, start, [side, side], [2, 3], [2, 2]) for start in ([0, 0], [0, 1], [1, 0], [1, 1])]

    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    averages: dict[str, Form] = {
        "plain": lambda w, v: w("AveragePool", v, **window),
        "as a convolution": lambda w, v: w("Conv", v, np.full((channels, 1, 2, 2), 0.25), group=channels, **window),
        "as a mean": lambda w, v: w("Mean", *corners(w, v)),
    }
    maxima: dict[str, Form] = {
        "plain": lambda w, v: w("MaxPool", v, **window),
        "as a maximum": lambda w, v: w("Max", *corners(w, v)),
    }
    norms: dict[str, Form] = {
        "plain": lambda w, v: w("LpPool", v, **window),
        "from an average": lambda w, v: w("Sqrt", w("Mul", w("AveragePool", w("Mul", v, v), **window), 4.0)),
    }
    chosen: Block = pick(random, Block("AveragePool", averages), Block("MaxPool", maxima), Block("LpPool", norms))
    return chosen


def global_pool(random: Random, x: Array) -> Block | None:
    if x.ndim != 4:
        return None
    batch, channels = x.shape[:2]
    count = x[0, 0].size

    def rows(w: Writer, v: str) -> str:
        return w("Reshape", v, [batch, channels, count])

    def running_sum(w: Writer, v: str) -> str:
        sums = w("CumSum", w("Mul", rows(w, v), 1 / count), np.int64(2))
        return w("Flatten", w.slice(sums, 2, count - 1, count))

    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Flatten", w("GlobalAveragePool", v)),
        "in two stages": lambda w, v: w("ReduceMean", w("ReduceMean", v, [2], keepdims=0), [2], keepdims=0),
        "as a product": lambda w, v: w("Flatten", w("MatMul", rows(w, v), np.full((count, 1), 1 / count))),
        "as a running sum": running_sum,
    }
    return Block("GlobalAveragePool", forms)


def resize(random: Random, x: Array) -> Block | None:
    if x.ndim != 4 or x.shape[-1] > 12:
        return None
    side = x.shape[-1]
    new_side = pick(random, 8, 12, 16)
    sizes = [*x.shape[:2], new_side, new_side]
    coordinates = (np.arange(new_side) + 0.5) * side / new_side - 0.5
    matrix = np.stack([np.interp(coordinates, np.arange(side), column) for column in np.eye(side)])
    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Resize", v, "", "", sizes, mode="linear"),
        "as two products": lambda w, v: w("MatMul", matrix.T, w("MatMul", v, matrix)),
    }
    return Block("Resize", forms)


def reflected_blur(random: Random, x: Array) -> Block | None:
    if x.ndim != 4 or x.shape[-1] < 4:
        return None
    channels = x.shape[1]
    taps = random.uniform(-0.3, 0.8, (channels, 1, 3, 1))

    def padded(w: Writer, v: str) -> str:
        return w("Pad", v, [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect")

    def separated(w: Writer, v: str) -> str:
        return w("Conv", w("Conv", padded(w, v), taps, group=channels), taps.swapaxes(2, 3), group=channels)

    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Conv", padded(w, v), taps * taps.swapaxes(2, 3), group=channels),
        "separated": separated,
    }
    return Block("Pad and Conv", forms)
