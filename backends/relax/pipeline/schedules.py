"""Rules that tile, vectorize and thread a fused kernel. A kernel that none fits keeps its plain loops."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from .processor import Processor
from .products import PRODUCT, STAGED, ravelled
from .rows import LANES

_LEAST_THREADED = 16_384
"""Elements. Below that, waking the threads costs more than they save."""
_Block = Any
_Loop = Any


def scheduled(kernel: tirx.PrimFunc, processor: Processor) -> tirx.PrimFunc:
    rules: Sequence[Callable[[_Rules], None]] = (_Rules.together, _Rules.apart)
    for rule in rules:
        with contextlib.suppress(s_tir.ScheduleError, _NoFit, tvm.error.InternalError):
            rule(attempt := _Rules(kernel, processor))
            return attempt.schedule.mod["main"].with_attrs(dict(kernel.attrs))
    return kernel


class _NoFit(Exception):
    pass


class _Rules:
    def __init__(self, kernel: tirx.PrimFunc, processor: Processor) -> None:
        if not isinstance(kernel.body, s_tir.SBlockRealize):
            raise _NoFit
        self.schedule = s_tir.Schedule(tvm.IRModule({"main": kernel}), error_render_level="none", enable_check=False)
        self._processor = processor
        self._blocks = [block for block in self._children() if not self._inlined(block)]

    def together(self) -> None:
        """What feeds the last block is computed in its loops, a tile or a row at a time."""
        *earlier, last = self._blocks
        names = {self._name(block): block for block in earlier}
        if PRODUCT in names and self._is_spatial(last):
            for block in earlier:
                self._tiled(block, last) if self._name(block) == PRODUCT else self._alone(block)
        elif any(name.startswith(LANES) for name in names) and self._is_spatial(last):
            self._by_rows(earlier, last)
        else:
            raise _NoFit

    def apart(self) -> None:
        for block in self._blocks:
            self._alone(block)

    def _tiled(self, product: _Block, result: _Block) -> None:
        schedule, notes = self.schedule, self.schedule.get(product).annotations
        height, width, run, axes = (int(notes[key]) for key in ("rows", "columns", "run", "row_axes"))
        sizes = self._extents(schedule.get_loops(result))[-axes - 1 : -1]
        # Had their loops only been fused, TVM could not tell which rows a tile reads where it spans two lines of a map.
        index = [tirx.Var("i", "int64") for _ in schedule.get_loops(result)]
        flat = [*index[: -axes - 1], ravelled(index[-axes - 1 : -1], sizes), index[-1]]
        schedule.transform_block_layout(result, tirx.IndexMap(index, flat, None))
        *batch, rows, columns = schedule.get_loops(result)
        runs, tiles, row = schedule.split(rows, [None, run, height])
        blocks, column = schedule.split(columns, [None, width])
        schedule.reorder(runs, blocks, tiles, row, column)
        self._unrolled(column, result)
        schedule.compute_at(product, tiles, preserve_unit_loops=True)
        inner = schedule.get_loops(product)[len(batch) + 3 :]
        count = sum(variable.iter_type == tirx.IterVar.DataPar for variable in schedule.get(product).iter_vars)
        if self._extents(inner[:count]) != [*[1] * (count - 2), height, width]:  # A broadcast has enlarged the result.
            raise _NoFit
        schedule.reorder(*inner[count:], *inner[count - 2 : count])
        schedule.unroll(inner[count - 2])
        self._threaded([*batch, runs, blocks, tiles], math.prod(self._extents(inner)) // 16)
        self._unrolled(inner[count - 1], product)
        schedule.decompose_reduction(product, inner[count])

    def _by_rows(self, earlier: list[_Block], last: _Block) -> None:
        schedule, loops = self.schedule, self.schedule.get_loops(last)
        lanes = next(block for block in earlier if self._name(block).startswith(LANES))
        rank = len(self._loops(lanes)[0]) - (not self._name(lanes).startswith(f"{LANES}_rest"))
        if self._extents(loops[:rank]) != self._extents(schedule.get_loops(lanes)[:rank]) or len(loops) > rank + 1:
            raise _NoFit
        work = math.prod(self._extents(schedule.get_loops(lanes)[rank:]))
        for block in reversed(earlier):
            schedule.compute_at(block, loops[rank - 1], preserve_unit_loops=True)
        for block in [*earlier, last]:
            own = schedule.get_loops(block)
            spatial = len(schedule.get(block).writes[0].region)
            if spatial > rank and block is not last:
                schedule.reorder(*own[rank + spatial :], own[rank + spatial - 1])
            if spatial > rank:
                self._vectorized(own[-1] if block is last else own[rank + spatial - 1], block)
        self._threaded(loops[:rank], work)

    def _alone(self, block: _Block) -> None:
        schedule, loops = self.schedule, self.schedule.get_loops(block)
        (spatial, sums), extents = self._loops(block), self._extents(loops)
        if not spatial or len(loops) != len(schedule.get(block).iter_vars):
            return
        spatial = [loop for loop, extent in zip(spatial, self._extents(spatial), strict=True) if extent > 1] or spatial[
            -1:
        ]
        *outer, last = spatial
        lanes, length = self._lanes(block), self._extents([last])[0]
        if math.prod(self._extents(outer)) < 4 and length % (4 * lanes) == 0:
            part, last = schedule.split(last, [None, 4 * lanes])
            outer.append(part)
        schedule.reorder(*outer, *sums, last)
        # Loops of one trip stand between the others, so only the whole run of them can be fused.
        nest = schedule.get_loops(block)
        ahead = next(n for n, loop in enumerate(nest) if schedule.get(loop).same_as(schedule.get([*sums, last][0])))
        self._vectorized(last, block)
        self._threaded(
            nest[:ahead], math.prod(extents) // max(math.prod(self._extents(nest[:ahead])), 1) * self._cost(block)
        )

    def _unrolled(self, loop: _Loop, block: _Block) -> None:
        """LLVM makes poor code of a vector whose length is no power of two."""
        vectors, lanes = self.schedule.split(loop, [None, math.gcd(self._extents([loop])[0], self._lanes(block))])
        self.schedule.unroll(vectors)
        self.schedule.vectorize(lanes)

    def _vectorized(self, loop: _Loop, block: _Block) -> None:
        """A length that no vector divides is left to LLVM, which can end a loop with narrower ones.

        So is bfloat16, since TVM cannot store a vector of it that repeats one value.
        """
        length, lanes = self._extents([loop])[0], self._lanes(block)
        width = next((w for w in (lanes, lanes // 2, lanes // 4) if w > 1 and length % w == 0), 1)
        if width > 1 and self._dtype(block) != "bfloat16":
            self.schedule.vectorize(self.schedule.split(loop, [None, width])[1])

    def _threaded(self, loops: Sequence[_Loop], work_of_each: int) -> None:
        """Only as many loops are fused as it takes to share the work evenly, since each costs a division."""
        extents = self._extents(loops)
        if math.prod(extents) > 1 and math.prod(extents) * work_of_each >= _LEAST_THREADED:
            count = next(
                (n for n in range(1, len(loops)) if math.prod(extents[:n]) % 16 == 0 or math.prod(extents[:n]) > 64),
                len(loops),
            )
            self.schedule.parallel(self.schedule.fuse(*loops[:count]))

    def _inlined(self, block: _Block) -> bool:
        if self._name(block).startswith(STAGED) or not self._is_spatial(block):
            return False
        try:
            self.schedule.compute_inline(block)
        except s_tir.ScheduleError:  # It is an output.
            return False
        return True

    def _children(self) -> list[_Block]:
        blocks = list(self.schedule.get_child_blocks(self.schedule.get_sblock("root")))
        if not blocks or not all(self.schedule.get(block).iter_vars for block in blocks):
            raise _NoFit
        return blocks

    def _name(self, block: _Block) -> str:
        return str(self.schedule.get(block).name_hint)

    def _is_spatial(self, block: _Block) -> bool:
        return all(variable.iter_type == tirx.IterVar.DataPar for variable in self.schedule.get(block).iter_vars)

    def _loops(self, block: _Block) -> tuple[list[_Loop], list[_Loop]]:
        """The spatial ones, and those that it sums over."""
        kinds = [variable.iter_type == tirx.IterVar.DataPar for variable in self.schedule.get(block).iter_vars]
        pairs = list(zip(self.schedule.get_loops(block), kinds, strict=False))
        return [loop for loop, is_spatial in pairs if is_spatial], [
            loop for loop, is_spatial in pairs if not is_spatial
        ]

    def _extents(self, loops: Sequence[_Loop]) -> list[int]:
        extents = [self.schedule.get(loop).extent for loop in loops]
        if not all(isinstance(extent, tirx.IntImm) and extent.value > 0 for extent in extents):
            raise _NoFit
        return [extent.value for extent in extents]

    def _lanes(self, block: _Block) -> int:
        return self._processor.lanes(self._dtype(block))

    def _dtype(self, block: _Block) -> str:
        return str(self.schedule.get(block).writes[0].source.dtype)

    def _cost(self, block: _Block) -> int:
        return 4 if self._name(block).startswith("window") else len(self.schedule.get(block).reads) or 1
