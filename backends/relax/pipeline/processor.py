"""What the rules need to know of a CPU, and the register tile that follows from it."""

import functools
import math
from dataclasses import dataclass

import tvm

_MOST_ROWS = 12
"""Each row of a tile takes a general register for its address."""
_BYTES_KEPT_IN_CACHE = 384 << 10


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    run: int
    """How many tiles of rows go over one block of columns before the next block, while their inputs stay cached."""

    def padded_rows(self, rows: int) -> int:
        return math.ceil(rows / (self.rows * self.run)) * self.rows * self.run


@dataclass(frozen=True)
class Processor:
    vector_bytes: int
    registers: int

    @classmethod
    def of(cls, target: tvm.target.Target) -> "Processor":
        def has(feature: str) -> bool:
            return bool(tvm.target.codegen.target_has_features(feature, target))

        triple = str(target.attrs.get("mtriple", "") or tvm.target.codegen.llvm_get_system_triple())
        if triple.startswith(("aarch64", "arm64")):
            return cls(16, 32)
        return cls(64, 32) if has("avx512f") else cls(32, 16) if has("avx") else cls(16, 16)

    def lanes(self, dtype: str) -> int:
        """Narrow types are widened to compute with."""
        return self.vector_bytes // max(tvm.DataType(dtype).bits // 8, 4)

    @functools.cache  # noqa: B019  (there are few processors)
    def tile(self, rows: int, columns: int, depth: int, dtype: str, must_divide: bool = False) -> Tile:
        """The one with the fewest cycles on a core that does two vector products and two loads in each."""
        lanes, size = self.lanes(dtype), tvm.DataType(dtype).bits // 8

        def cycles(tile: tuple[int, int]) -> float:
            height, vectors = tile[0], tile[1] // math.gcd(tile[1], lanes)
            # A product's latency, and the weights' way from the second-level cache, bound a step too.
            step = max(height * vectors / 2, 0.7 * (height + vectors), 4, 2.2 * vectors) + 0.1 * (height + vectors)
            ending = 2 * height * (tile[1] if columns % tile[1] else vectors) + 20
            return math.ceil(rows / height) * math.ceil(columns / tile[1]) * (depth * step + ending)

        widths = [
            w for w in range(1, 6 * lanes + 1) if columns % w == 0 or (w % min(lanes, 4) == 0 and not must_divide)
        ]
        tiles = [
            (height, width)
            for width in widths
            for height in range(1, min(rows, _MOST_ROWS) + 1)
            if (height + 1) * (width // math.gcd(width, lanes)) < self.registers
        ]
        height, width = min(tiles, key=cycles)
        count = math.ceil(rows / height)
        if columns * depth * size <= _BYTES_KEPT_IN_CACHE // 4:
            return Tile(height, width, 1)
        longest = max(_BYTES_KEPT_IN_CACHE // (height * min(depth, 1024) * size), 1)
        runs = range(min(longest, count), longest // 2 if longest < count else count - 1, -1)
        return Tile(height, width, min(runs, key=lambda run: -count % run))
