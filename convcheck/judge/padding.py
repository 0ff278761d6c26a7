"""The positions that a mask marks as padding, and the outputs that have those positions."""

import numpy as np

from convcheck.tensors import Array, Tensors


def padding_of(mask: Array, name: str, reference: Tensors) -> Array | None:
    """Mark the elements of an output that lie where `mask` is 0. Return None if it does not have the mask's axes."""
    shape = reference[name].shape
    if not mask.ndim or shape[: mask.ndim] != mask.shape:
        return None
    # A pooled output has the mask's shape too, if the sequence happens to be as long as the model is wide.
    if mask.ndim == len(shape) > 1 and any(other.shape == (*shape, shape[-1]) for other in reference.values()):
        return None
    return np.broadcast_to((mask == 0).reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def without_padding(outputs: Tensors, reference: Tensors, mask: Array) -> Tensors:
    """Give the outputs the reference's values on the padding."""
    judged = dict(outputs)
    for name, got in outputs.items():
        is_comparable = name in reference and (got.shape, got.dtype) == (reference[name].shape, reference[name].dtype)
        if is_comparable and (padding := padding_of(mask, name, reference)) is not None:
            judged[name] = np.where(padding, reference[name], got)
    return judged


def masks_that_cover(wrong: Array, name: str, inputs: Tensors, reference: Tensors) -> set[str]:
    """Name the inputs that are masks, and on whose padding all the `wrong` elements of an output lie."""
    found = set()
    for input_name, mask in inputs.items():
        is_mask = mask.any() and bool(np.isin(mask, (0, 1)).all())
        padding = padding_of(mask, name, reference) if is_mask else None
        if padding is not None and not (wrong & ~padding).any():
            found.add(input_name)
    return found
