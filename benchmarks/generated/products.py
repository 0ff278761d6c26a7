"""Matrix products, attention and recurrent layers, with their sums and factors in other orders."""

import numpy as np

from convcheck.tensors import Array

from .writer import Block, Form, Random, Writer, pick, weights

_TENSOR_CORE_DEPTH = 16
_MAX_PARTIAL_SUMS = 64


def linear(random: Random, x: Array) -> Block | None:
    if x.ndim > 3:
        return None
    width = x.shape[-1]
    weight = weights(random, (width, pick(random, 8, 16, 32, 64)), width, x)
    bias = random.normal(0, 0.3, weight.shape[1])
    order = random.permutation(width)

    def in_steps(w: Writer, v: str) -> str:
        """In half precision, this is what a half-precision accumulator does."""
        depth = max(_TENSOR_CORE_DEPTH, width // _MAX_PARTIAL_SUMS)
        parts = [w("MatMul", w.slice(v, -1, k, k + depth), weight[k : k + depth]) for k in range(0, width, depth)]
        return w("Add", w.add_up(parts), bias)

    def by_gemm(w: Writer, v: str) -> str:
        product = w("Gemm", w("Reshape", v, [-1, width]), weight.T / 3, bias, transB=1, alpha=3.0)
        return w("Reshape", product, [*x.shape[:-1], -1])

    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Add", w("MatMul", v, weight), bias),
        "terms shuffled": lambda w, v: w("Add", w("MatMul", w("Gather", v, order, axis=-1), weight[order]), bias),
        "accumulated in steps": in_steps,
        "Gemm": by_gemm,
        "Einsum": lambda w, v: w("Add", bias, w("Einsum", v, weight.T, equation="...k,nk->...n")),
    }
    return Block("MatMul", forms)


def low_rank(random: Random, x: Array) -> Block | None:
    if x.ndim > 3 or x.shape[-1] > 256:
        return None
    width = x.shape[-1]
    base, down = weights(random, (width, 16), width, x), weights(random, (width, 4), width, x)
    up = random.normal(0, 0.3, (4, 16))
    mean = x.mean(tuple(range(x.ndim - 1)))

    def plain(w: Writer, v: str) -> str:
        centred = w("Sub", v, mean)
        return w("Add", w("MatMul", centred, base), w("MatMul", w("MatMul", centred, down), up))

    merged = base + down @ up
    forms: dict[str, Form] = {
        "plain": plain,
        "merged": lambda w, v: w("MatMul", w("Sub", v, mean), merged),
        "merged with its mean": lambda w, v: w("Sub", w("MatMul", v, merged), mean @ merged),
    }
    return Block("low-rank update", forms)


def attention(random: Random, x: Array) -> Block | None:
    if x.ndim != 3 or x.shape[1] > 64 or x.shape[2] > 64:
        return None
    _, length, width = x.shape
    query, key, value = weights(random, (3, width, width), width, x)
    scale = width**-0.5
    hidden = np.triu(np.ones((length, length), bool), 1) & (random.random() < 0.5)

    def scores(w: Writer, q: str, v: str) -> str:
        return w("MatMul", q, w("Transpose", w("MatMul", v, key), perm=[0, 2, 1]))

    def plain(w: Writer, v: str) -> str:
        logits = w("Add", w("Mul", scores(w, w("MatMul", v, query), v), scale), hidden * -1e4)
        return w("Add", v, w("MatMul", w("Softmax", logits), w("MatMul", v, value)))

    def reassociated(w: Writer, v: str) -> str:
        logits = w("MatMul", w("MatMul", v, query @ key.T * scale), w("Transpose", v, perm=[0, 2, 1]))
        return w("Add", v, w("MatMul", w("MatMul", w("Softmax", w("Where", hidden, -np.inf, logits)), v), value))

    def divided_last(w: Writer, v: str) -> str:
        logits = w("Add", scores(w, w("MatMul", v, query * scale), v), hidden * -1e4)
        shares = w("Exp", w("Sub", logits, w("ReduceMax", logits, [-1])))
        return w("Add", w("Div", w("MatMul", shares, w("MatMul", v, value)), w("ReduceSum", shares, [-1])), v)

    return Block("attention", {"plain": plain, "reassociated": reassociated, "divided last": divided_last})


def recurrent(random: Random, x: Array) -> Block | None:
    if x.ndim != 3 or x.shape[1] > 8:
        return None
    batch, length, width = x.shape
    size = 8
    operator, gates = pick(random, ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    weight = weights(random, (gates * size, width), width, x)
    recurrence = random.normal(0, 0.7 * size**-0.5, (gates * size, size))

    def plain(w: Writer, v: str) -> str:
        states = w(operator, w("Transpose", v, perm=[1, 0, 2]), weight[None], recurrence[None], hidden_size=size)
        return w("Transpose", w("Squeeze", states, [1]), perm=[1, 0, 2])

    def unrolled(w: Writer, v: str) -> str:
        projected = w("MatMul", v, weight.T)
        h = c = w("Identity", np.zeros((batch, 1, size)))
        states = []
        for time in range(length):
            now = w.slice(projected, 1, time, time + 1)
            sums = w("Add", now, w("MatMul", h, recurrence.T))
            gate = [w.slice(sums, 2, n * size, (n + 1) * size) for n in range(gates)]
            if operator == "LSTM":
                i, o, f = (w("Sigmoid", part) for part in gate[:3])
                c = w("Add", w("Mul", f, c), w("Mul", i, w("Tanh", gate[3])))
                h = w("Mul", o, w("Tanh", c))
            elif operator == "GRU":
                reset = w("MatMul", w("Mul", w("Sigmoid", gate[1]), h), recurrence[2 * size :].T)
                new = w("Tanh", w("Add", w.slice(now, 2, 2 * size, 3 * size), reset))
                h = w("Add", new, w("Mul", w("Sigmoid", gate[0]), w("Sub", h, new)))
            else:
                h = w("Tanh", sums)
            states.append(h)
        return w("Concat", *states, axis=1)

    return Block(operator, {"plain": plain, "unrolled": unrolled})


def running_sum(random: Random, x: Array) -> Block | None:
    width = x.shape[-1]
    if width > 256:
        return None
    forms: dict[str, Form] = {
        "plain": lambda w, v: w("Mul", w("CumSum", v, np.int64(-1)), width**-0.5),
        "as a product": lambda w, v: w("MatMul", v, np.triu(np.full((width, width), width**-0.5))),
    }
    return Block("CumSum", forms)


def spectrum(random: Random, x: Array) -> Block | None:
    width = x.shape[-1]
    if x.ndim > 3 or not 8 <= width <= 64:
        return None
    basis = np.fft.rfft(np.eye(width)) / np.sqrt(width)

    def plain(w: Writer, v: str) -> str:
        transformed = w("DFT", w("Unsqueeze", v, [-1]), "", np.int64(x.ndim - 1), onesided=1)
        return w("Mul", w("ReduceL2", transformed, [-1], keepdims=0), width**-0.5)

    def by_products(w: Writer, v: str) -> str:
        real, imaginary = w("MatMul", v, basis.real), w("MatMul", v, basis.imag)
        return w("Sqrt", w("Add", w("Mul", real, real), w("Mul", imaginary, imaginary)))

    return Block("DFT", {"plain": plain, "as products": by_products})


def reshape(random: Random, x: Array) -> Block | None:
    """Turn a map into tokens, or anything into one long row."""
    if x.ndim == 2:
        return None
    if x.ndim == 4 and random.random() < 0.5:
        rows = [len(x), x.shape[1], -1]
        return Block("to tokens", {"plain": lambda w, v: w("Transpose", w("Reshape", v, rows), perm=[0, 2, 1])})
    return Block("Flatten", {"plain": lambda w, v: w("Flatten", v)})
