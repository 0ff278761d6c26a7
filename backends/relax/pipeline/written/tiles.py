"""One register tile of a matrix product."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ..gemm import Index
from ..loops import Fetch, Statement, in_order, in_steps, new_buffer, store, vectors, with_buffers
from ..sizes import Size


@dataclass(frozen=True)
class Tiler:
    """Writes the tiles of one width."""

    width: int
    lanes: int
    dtype: str

    def tile(
        self,
        height: int,
        depth: Size,
        term: Callable[[int, Index, Index], Any],
        write: Callable[[int, Index, Any], Statement],
        fetch: Fetch | None = None,
    ) -> Statement:
        """Sum `term(row, k, column)` over k, and pass each sum to `write(row, column, sum)`."""
        sums = new_buffer((height, self.width), self.dtype, "sums")

        def step(k: Index) -> Statement:
            return self._each(height, lambda row, i: store(sums, (row, i), sums[row, i] + term(row, k, i)))

        clear = self._each(height, lambda row, i: store(sums, (row, i), tirx.const(0, self.dtype)))
        results = self._each(height, lambda row, i: write(row, i, sums[row, i]))
        return with_buffers([sums], in_order([clear, in_steps(depth, step, fetch), results]))

    def _each(self, height: int, body: Callable[[int, Index], Statement]) -> Statement:
        return in_order(vectors(self.width, self.lanes, functools.partial(body, row)) for row in range(height))
