"""The culprits that a quantized check's judge knows without a search: wrong constants, bad scales and lossy layers."""

import dataclasses
from collections.abc import Sequence

from convcheck.quantization.findings import BadScale, LayerName, Weighing, WrongKernel
from convcheck.quantization.judge import QuantizedJudge
from convcheck.results import Check, Culprit, Stage

_HARMLESS = 0.25
"""A layer that causes less than this share of the worst one's error is no culprit."""
_MOST_LOSSY_LAYERS = 5


def with_culprits(check: Check, judge: QuantizedJudge, is_port: bool) -> Check:
    """Add them to those that a search has found. A port's search has already named its wrong constants."""
    if check.status != "fail":
        return check
    bugs = [one for one in check.culprits if one.stage == "port"] if is_port else wrong_constants(judge, "passes")
    others = [one for one in check.culprits if one.stage != "port"]
    return dataclasses.replace(check, culprits=(*bugs, *_costly_quantizers(judge), *others))


def wrong_constants(judge: QuantizedJudge, stage: Stage) -> list[Culprit]:
    is_proved = not judge.function.failed
    proof = ". Proved: with the source's values there, and no quantizers, it is the source" if is_proved else ""
    return [
        _culprit([fault.layer], stage, f"{fault.layer}: {fault.hint}{proof}", fault.hint, is_proved)
        for fault in judge.tracing.faults
    ]


def _costly_quantizers(judge: QuantizedJudge) -> list[Culprit]:
    """Blame the bad scales. If there are none, and the loss is too large, blame the layers that cause most of it."""
    if judge.weighing is None or (judge.has_bug and not judge.is_by_tolerance):
        return []
    if judge.bad_scales:
        return [_of_scale(scale) for scale in judge.bad_scales]
    return _lossy_layers(judge.weighing) if judge.loses_too_much and not judge.is_miscomputed else []


def of_kernel(kernel: WrongKernel) -> Culprit:
    message = (
        f"the runtime computes {kernel.layer} wrongly: on exact inputs, "
        f"{100 * kernel.share:.2g}% of its results are off, by up to {kernel.max_abs:.3g}"
    )
    if kernel.cause:
        message += f". The cause is that {kernel.cause}"
    return dataclasses.replace(_culprit([kernel.layer], "backend", message), max_abs=kernel.max_abs)


def of_whole_model(judge: QuantizedJudge) -> Culprit:
    """Name at least the stage, where no layer could be found."""
    if judge.function.failed:
        return Culprit((), (), "", "", None, "port", "it is not the source, but the layer could not be found")
    message = "its graph is right, and its runtime does not compute it. The layer could not be found"
    return Culprit((), (), "", "", None, "backend", message)


def _of_scale(scale: BadScale) -> Culprit:
    message = f"{scale.layer} is badly calibrated, and loses {scale.bits_lost:.1f} bits: {scale.hint}"
    return _culprit([scale.layer, *scale.readers[:2]], "calibration", message, scale.hint)


def _lossy_layers(weighing: Weighing) -> list[Culprit]:
    least = _HARMLESS * max((layer.share for layer in weighing.layers), default=0)
    culprits = []
    for name, layer in list(zip(weighing.names, weighing.layers, strict=True))[:_MOST_LOSSY_LAYERS]:
        if layer.share and layer.share >= least:
            message = (
                f"quantizing {name} causes {layer.share:.0%} of the error. Keep it in float, or give it finer scales"
            )
            culprits.append(_culprit([name], "precision", message))
    return culprits


def _culprit(layers: Sequence[LayerName], stage: Stage, message: str, hint: str = "", proved: bool = False) -> Culprit:
    first = layers[0]
    return Culprit(
        nodes=tuple(layer.node for layer in layers),
        ops=tuple(layer.op for layer in layers),
        module=first.origin.module,
        source=first.origin.source,
        reproducer=None,
        stage=stage,
        message=message,
        port_module=first.port_origin.module,
        port_source=first.port_origin.source,
        hint=hint,
        proved=proved,
    )
