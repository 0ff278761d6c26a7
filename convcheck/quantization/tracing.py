"""Tracing a quantized graph's constants to the source's, so that it can run as if it had never been quantized.

A constant that is within half a step of the source's gets the source's value. One that is further off is a fault,
unless the port makes up for it elsewhere, or a quantizer has moved it on purpose.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from convcheck.graph.model import Graph, Node, Value, constant, name_of, reads
from convcheck.graph.origin import origin_of, parent_of
from convcheck.graph.quantized.form import Form, Quantizer
from convcheck.graph.quantized.int8 import served_by
from convcheck.quantization.absorbed import restore_clips
from convcheck.quantization.findings import LayerName, Tracing, WrongConstants
from convcheck.quantization.hints import Hint, of_constant, of_misreading
from convcheck.quantization.layers import bias_of, head_of, lineages, readers_of, stored, weight_of
from convcheck.quantization.originals import Match, Originals, match_bias
from convcheck.quantization.simulation import Simulation, constants_of, relative_error
from convcheck.tensors import Array, Tensors

# These hold for powers of errors.
_MADE_UP_FOR = 2.25
"""If mending a constant multiplies the error by more, another part of the port has made up for it."""
_NO_EFFECT = 1e-10
_BETTER_THAN_ROUNDING = 0.95
_SHARE_OF_ADJUSTED_LAYERS = 0.25


@dataclass
class _Doubt:
    """The constants of one layer that are not the source's."""

    mends: Tensors = field(default_factory=dict)
    hints: list[Hint] = field(default_factory=list)
    is_in_weight: bool = False


class Traced:
    """`inputs` and `reference` are one sample of the source, on which doubts are settled."""

    def __init__(self, form: Form, source: Graph, inputs: Tensors, reference: Tensors) -> None:
        self.form = form
        self.exact: Tensors = {}
        """The source's values for the constants that have been traced or mended."""
        self.owners: dict[str, Node] = {}
        """The layer of each constant that a run can vary."""
        self._source = source
        self._counterparts: dict[Node, Node] = {}
        self._source_weights: dict[str, str] = {}
        self._doubts: dict[Node, _Doubt] = {}
        self._match_constants(Originals(source))
        self._lineages = lineages(form.graph, self._source_weights)
        restore_clips(form, source, self._lineages)
        self._doubt_misreadings()
        self.as_is = constants_of(form.graph, self.owners)
        self.simulation = Simulation(form, self.owners)
        faults, adjusted = self._settle_doubts(inputs, reference)
        self.untraced = [name for name in form.weights if name not in self.exact]
        layers = dict.fromkeys(str(self.name_of(self.owners[name])) for name in self.untraced)
        self.tracing = Tracing(tuple(faults), tuple(layers), adjusted)

    @property
    def restored(self) -> Tensors:
        return self.as_is | self.exact

    def owner_of(self, quantizer: Quantizer) -> Node:
        """A quantizer belongs to the layer whose result it rounds, unless it is there for a reader's sake."""
        head = head_of(quantizer.tensor)
        if head is not None and quantizer.grid is not None and served_by(quantizer.node) is None:
            return head
        return next(readers_of(quantizer.dequantizer.outputs[0]), head or quantizer.node)

    def name_of(self, node: Node) -> LayerName:
        ours = self._counterparts.get(node) or self._counterpart_of(node)
        named = ours or node
        return LayerName(name_of(ours) if ours else parent_of(node), named.op_type, origin_of(named), origin_of(node))

    def _counterpart_of(self, node: Node) -> Node | None:
        alike = [
            other
            for other, lineage in self._source_lineages.items()
            if other.op_type == node.op_type and lineage == self._lineages.get(node.outputs[0])
        ]
        same_id = (
            other for other in self._source.graph if (other.name, other.op_type) == (parent_of(node), node.op_type)
        )
        return next((other for other in alike if other.name == parent_of(node)), next(iter(alike), next(same_id, None)))

    @functools.cached_property
    def _source_lineages(self) -> Mapping[Node, frozenset[str]]:
        found = lineages(self._source)
        return {node: found[node.outputs[0]] for node in self._source.graph}

    def _match_constants(self, originals: Originals) -> None:
        grids = self.form.weights
        products = [(node, weight) for node in self.form.graph.graph if (weight := weight_of(node)) is not None]
        for node, weight in sorted(products, key=lambda pair: _array(pair[1]).size):
            match = originals.match(_array(weight), grids.get(name_of(weight)), parent_of(node))
            if match is not None:
                self._counterparts[node] = match.original.reader
                self._source_weights[name_of(weight)] = match.original.name
            if weight.name not in grids:
                continue
            self._record(weight, node, match, "weight")
            if match is not None and (bias := bias_of(node)) is not None:
                self._record(bias, node, match_bias(_array(bias), grids.get(name_of(bias)), match.original), "bias")
        for node in self.form.graph.graph:
            for value in filter(None, map(stored, reads(node))):
                if value.name in grids and value.name not in self.owners and node in set(readers_of(value)):
                    self._match_other(value, head_of(node.outputs[0]) or node, originals)
        for name in grids.keys() - self.owners.keys():
            self.owners[name] = self.form.graph.graph.initializers[name].consumers()[0]

    def _match_other(self, value: Value, layer: Node, originals: Originals) -> None:
        array, grid = _array(value), self.form.weights[name_of(value)]
        if array.size == 1 and grid.steps(array).item() in (grid.low, grid.high, grid.zero.item()):
            self.owners[name_of(value)] = layer
            self.exact[name_of(value)] = array  # Its scale was made for this one number.
        else:
            self._record(value, layer, originals.match(array, grid, parent_of(layer)), "constant")

    def _record(self, value: Value, layer: Node, match: Match | None, role: str) -> None:
        name, array = name_of(value), _array(value)
        self.owners.setdefault(name, layer)
        if match is None:
            return
        exact = np.asarray(match.values, array.dtype, order="C")
        if match.fits:
            self.exact[name] = exact
            return
        doubt = self._doubts.setdefault(layer, _Doubt())
        doubt.mends[name] = exact
        doubt.hints.append(of_constant(role, array, exact, self.form.weights.get(name)))
        doubt.is_in_weight |= role == "weight"

    def _doubt_misreadings(self) -> None:
        for misreading in self.form.misreadings:
            layer = self.owner_of(misreading.quantizer)
            doubt = self._doubts.setdefault(layer, _Doubt())
            for value, neutral in ((misreading.factor, 1), (misreading.offset, 0)):
                self.owners[name_of(value)] = layer
                doubt.mends[name_of(value)] = np.full_like(_array(value), neutral)
            if (hint := of_misreading(misreading)) not in doubt.hints:
                doubt.hints.append(hint)

    def _settle_doubts(self, inputs: Tensors, reference: Tensors) -> tuple[list[WrongConstants], int]:
        """Mend each fault. Return the faults, the worst first, and the number of layers that were adjusted."""
        if not self._doubts:
            return [], 0
        outputs = self.simulation.run(inputs, self.restored)
        gap = relative_error(outputs, reference)
        effects = {}
        for layer, doubt in self._doubts.items():
            mended = self.simulation.run(inputs, self.restored | doubt.mends)
            if relative_error(mended, reference) <= _MADE_UP_FOR * gap + _NO_EFFECT:
                effects[layer] = relative_error(mended, outputs)
        for layer in effects:
            self.exact |= self._doubts[layer].mends
        wrong = [layer for layer in effects if effects[layer] > _NO_EFFECT or self._doubts[layer].is_in_weight]
        adjusted = self._adjusted(wrong, inputs, reference)
        ranked = sorted((layer for layer in wrong if layer not in adjusted), key=lambda layer: -effects[layer])
        texts = {layer: "; ".join(hint.text for hint in self._doubts[layer].hints) for layer in ranked}
        return [WrongConstants(self.name_of(layer), text) for layer, text in texts.items()], len(adjusted)

    def _adjusted(self, wrong: list[Node], inputs: Tensors, reference: Tensors) -> list[Node]:
        """Find the layers in which a quantizer has chosen the roundings or corrected the biases, as some do in all."""
        layers = [layer for layer in wrong if all(hint.may_be_on_purpose for hint in self._doubts[layer].hints)]
        weighted = {layer for layer in self.owners.values() if weight_of(layer) is not None}
        if len(layers) < max(2, _SHARE_OF_ADJUSTED_LAYERS * len(weighted)):
            return []
        grids = self.form.weights
        plain = {
            name: grids[name].rounded(array).astype(array.dtype) if name in grids else array
            for name, array in self.restored.items()
        }
        own = {name: self.as_is[name] for layer in layers for name in self._doubts[layer].mends}
        errors = [relative_error(self.simulation.run(inputs, values), reference) for values in (plain | own, plain)]
        return layers if errors[0] <= _BETTER_THAN_ROUNDING * errors[1] else []


def _array(value: Value) -> Array:
    array = constant(value)
    assert array is not None
    return array
