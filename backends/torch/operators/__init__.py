"""ONNX operators as plain torch functions, one family per file. `table` explains how a node binds to one.

Generated modules carry copies of these functions, docstrings and comments included. So they may use only torch, the
standard library and one another, and their names must be unique across the files. A function whose body is a single
`return` may be inlined instead, and a docstring would prevent that.
"""

from . import (  # noqa: F401  (importing a family fills the table)
    activation,
    arithmetic,
    control,
    convolution,
    fft,
    indexing,
    layout,
    matrices,
    normalization,
    quantization,
    recurrent,
    reduction,
    sampling,
)
