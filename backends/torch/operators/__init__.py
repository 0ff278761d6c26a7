"""ONNX operators as plain torch functions, a family to a file.

Generated modules carry copies of these functions, so they may use only torch, the standard library and one
another, and their names must be unique across the files. See `table` for how a node binds to one.
"""

from . import (  # noqa: F401  (importing a family fills the table)
    activation,
    arithmetic,
    control,
    convolution,
    indexing,
    layout,
    matrices,
    normalization,
    quantization,
    recurrent,
    reduction,
    sampling,
    spectra,
)
