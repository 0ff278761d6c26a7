"""Choosing the samples for a source: the user's data fitted to it, or generated inputs confirmed by running it."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convcheck.data.batching import Batching
from convcheck.data.domains import Domain, input_domains
from convcheck.data.fitting import Fitter
from convcheck.data.generator import generate
from convcheck.data.reading import Reader, Target
from convcheck.data.sample import Dataset, Sample
from convcheck.data.shapes import Specs, apply_inputs, candidates
from convcheck.data.streams import limited, peek
from convcheck.errors import CheckStopped, UsageError
from convcheck.sources.client import SourceClient
from convcheck.sources.translations import Translation, Translations
from convcheck.tensors import Tensors, TensorSpec, is_float, specs_of

DEFAULT_SAMPLES = 8
_SEARCH_SECONDS = 45


@dataclass(frozen=True)
class SampleOptions:
    reader: Reader | None = None
    inputs: Sequence[TensorSpec] = ()
    samples: int | None = None
    batch_size: int | None = None
    seed: int = 0
    is_in_files: bool = False


def choose_samples(feeding: SampleOptions, source: SourceClient, translations: Translations) -> tuple[Sample, Dataset]:
    """The dataset, and its first sample."""
    inputs = apply_inputs(source.description.inputs, feeding.inputs)
    if (reader := feeding.reader) is None:
        return peek(dataclasses.replace(_generated(feeding, inputs, source, translations), is_ours=True))
    model = source.description
    example = specs_of(model.example) if model.example else model.declared or ()
    # A module's example or trace gives its own batch size. An exported program's free one stays free.
    own = next((s.shape[0] for s in example[:1] if s.shape and inputs[0].shape is None), 1)

    def likely_input() -> TensorSpec:
        return inputs[0] if inputs[0].shape is not None else _confirm(feeding, inputs, source)[0][0]

    def read(default: int | None) -> tuple[Sample, Dataset]:
        target = Target(Fitter(inputs, model.float_dtype, {}), Batching(feeding.batch_size, default), likely_input)
        return peek(dataclasses.replace(limited(reader(target), feeding.samples), is_ours=feeding.is_in_files))

    first, dataset = read(own if isinstance(own, int) else 1)
    if first.is_slice and dataset.repeatable and not feeding.batch_size and _fault(source, first.inputs):
        whole, unbatched = read(None)
        if specs_of(whole.inputs) != specs_of(first.inputs) and not _fault(source, whole.inputs):
            unbatched.notes["the model does not take the data row by row, so it was fed as one sample"] = None
            return whole, unbatched
    return first, dataset


def _generated(feeding: SampleOptions, inputs: Specs, source: SourceClient, translations: Translations) -> Dataset:
    specs, trial, how = _confirm(feeding, inputs, source)
    notes = {f"input shapes {how}, and confirmed by running: {' '.join(map(str, specs))}": None} if how else {}
    example = source.description.example
    example = example if example is not None and specs_of(example) == specs else None
    translation = translations.graph_for(trial)
    domains = input_domains(translation.graph) if isinstance(translation, Translation) else {}
    for name, array in trial.items():
        if (
            array.dtype.kind in "iu"
            and array.dtype.itemsize > 1
            and (not domains or (example and domains[name] == Domain()))
        ):
            # All that is known of such an integer is a range in which the model has run.
            domains = {**domains, name: Domain(int(array.min(initial=0)), int(array.max(initial=1)))}
    count = feeding.samples or DEFAULT_SAMPLES
    if example is not None and (fault := _fault(source, generate(specs, domains, feeding.seed, 0))):
        notes[f"only the model's example was used, because it does not run on generated inputs: {fault}"] = None
        return Dataset(lambda: iter([Sample(example, "example")]), "the model's example", 1, notes=notes)

    def samples() -> Iterator[Sample]:
        for number in range(count):
            # An example is often a mere placeholder of zeros, so it is never the only sample.
            if example is not None and number == 1:
                yield Sample(example, "example")
            else:
                yield Sample(generate(specs, domains, feeding.seed, number), f"generated[{number}]")

    with_example = ", and the model's example" if example is not None and count > 1 else ""
    return Dataset(samples, f"generated with seed {feeding.seed}{with_example}", count, notes=notes)


def _confirm(feeding: SampleOptions, inputs: Specs, source: SourceClient) -> tuple[Specs, Tensors, str]:
    """The first candidate that the source runs on, the values that it ran on, and where the shapes came from."""
    example = source.description.example
    first_fault, deadline = None, time.monotonic() + _SEARCH_SECONDS
    for specs, how in candidates(source.description, inputs, feeding.batch_size, source.guess_inputs):
        # Until the graph tells their range, ones are the likeliest integers to be valid.
        ones = {spec.name: Domain(1, 1) for spec in specs if not is_float(np.dtype(spec.dtype))}
        trial = (
            example if example is not None and specs_of(example) == specs else generate(specs, ones, feeding.seed, 0)
        )
        fault = _fault(source, trial)
        if fault is None:
            return specs, trial, how
        first_fault = first_fault or f"{' '.join(map(str, specs))} ({fault})"
        if time.monotonic() > deadline:
            break
    if feeding.inputs and first_fault:
        raise UsageError(f"{source.label} does not run on {first_fault}. Correct --input, or give samples with --data.")
    tried = f": it does not run on {first_fault}" if first_fault else ""
    raise UsageError(
        f"cannot find inputs for {source.label}{tried}. "
        "Pass --input NAME:1x3x224x224[:DTYPE] for each input, or give samples with --data."
    )


def _fault(source: SourceClient, inputs: Tensors) -> str | None:
    try:
        source.run(inputs)
    except CheckStopped as error:
        source.revive()
        return str(error)
    return None
