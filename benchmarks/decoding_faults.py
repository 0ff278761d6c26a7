"""Faults that show only after the prefill: does a default `compare` catch each, and at its first wrong step?

python benchmarks/decoding_faults.py
"""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import convcheck

WINDOW, POSITIONS = 24, 64
Arguments = dict[str, Any]
Fault = Callable[[Any, Arguments], None]
"""It changes the model or the arguments of one call."""


def source() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings: Arguments = {**sizes, **heads, "sliding_window": WINDOW, "max_position_embeddings": POSITIONS}
    return transformers.AutoModelForCausalLM.from_config(transformers.MistralConfig(initializer_range=0.2, **settings))


class Port(nn.Module):
    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self.model, self.fault = source().eval(), fault

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: Any = None) -> Any:
        seen = 0 if cache is None else cache.get_seq_length()
        positions = torch.arange(seen, seen + input_ids.shape[1])[None]
        arguments = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": positions,
            "cache": cache,
        }
        self.fault(self.model, arguments)
        return self.model(**arguments)


def _in_a_step(name: str, change: Callable[[Any], Any]) -> Fault:
    def fault(_: Any, arguments: Arguments) -> None:
        if arguments["cache"] is not None and arguments[name] is not None:
            arguments[name] = change(arguments[name])

    return fault


def _in_each_layer(change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Fault:
    def changed(cache: Any) -> Any:
        for layer in cache.layers:
            layer.keys, layer.values = change(layer.keys, layer.values)
        return cache

    return _in_a_step("cache", changed)


def _layers_reversed(cache: Any) -> Any:
    cache.layers.reverse()
    return cache


def _oldest_lost_at_the_edge(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    is_full = keys.shape[2] >= WINDOW - 1
    return (keys, torch.cat([values[:, :, 1:2], values[:, :, 1:]], 2)) if is_full else (keys, values)


def _stale(model: Any, arguments: Arguments) -> None:
    """Each step writes its keys and values into the place of the step before."""
    cache = arguments["cache"]
    model.steps = 0 if cache is None else model.steps + 1
    for layer in cache.layers if model.steps > 1 else ():
        layer.values = torch.cat([layer.values[:, :, :-1], layer.values[:, :, -2:-1]], 2)


def _table_of(length: int) -> Fault:
    return _in_a_step("position_ids", lambda positions: positions.clamp(max=length - 1))


FAULTS: dict[str, tuple[Fault, int]] = {
    "positions restart": (_in_a_step("position_ids", torch.zeros_like), 1),
    "positions one too far": (_in_a_step("position_ids", lambda positions: positions + 1), 1),
    "rotary table of 18 positions": (_table_of(18), 3),
    "rotary table one short": (_table_of(POSITIONS - 1), 5),
    "padding is attended to": (_in_a_step("attention_mask", torch.ones_like), 1),
    "mask aligned to the left": (_in_a_step("attention_mask", lambda mask: mask.roll(1, 1)), 1),
    "window edge": (_in_each_layer(_oldest_lost_at_the_edge), 3),
    "keys and values swapped": (_in_each_layer(lambda keys, values: (values, keys)), 1),
    "layers of the cache reversed": (_in_a_step("cache", _layers_reversed), 1),
    "grouped heads in another order": (_in_each_layer(lambda keys, values: (keys.flip(1), values.flip(1))), 1),
    "stale cache": (_stale, 2),
    "cache kept in bfloat16": (_in_each_layer(lambda k, v: (k.bfloat16().float(), v.bfloat16().float())), 1),
}
"""Each with the first step that it makes wrong, in the first probe that reaches it."""


def example() -> dict[str, Tensor]:
    ids = torch.randint(200, (1, 16), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def first_wrong_step(port: nn.Module) -> int | None:
    inputs = {"input_ids": (1, 16), "attention_mask": (1, 16)}
    typed = [f"{name}:{rows}x{length}:int64" for name, (rows, length) in inputs.items()]
    (check,) = convcheck.compare(source().eval(), against=port, inputs=typed, locate=False).checks
    found = re.search(r"first goes wrong at step (\d+)", check.message)
    return int(found[1]) if check.status == "fail" and found else None


def main() -> None:
    print("| Fault | One forward pass under `allclose` | First wrong step | convcheck names |\n|---|---|--:|--:|")
    for name, (fault, step) in FAULTS.items():
        port = Port(fault).eval()
        with torch.no_grad():
            is_close = torch.allclose(copy.deepcopy(port)(**example()).logits, source().eval()(**example()).logits)
        print(f"| {name} | {'passes' if is_close else 'fails'} | {step} | {first_wrong_step(port)} |", flush=True)


if __name__ == "__main__":
    main()
