"""Rules that tile, vectorize and parallelize a fused kernel."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from . import written
from .gemm import PRODUCT_BLOCK, STAGED_BLOCK, SYMBOLIC_PRODUCT_BLOCK, ravel_index
from .processor import MIN_PARALLEL_WORK, Processor
from .reductions import LANES_BLOCK, TAIL_BLOCK
from .sizes import Size, are_equal, is_static, sizes_of
from .tile_loops import TiledProduct
from .windows import WINDOW_BLOCK

_MIN_WORK_PER_DIVISION = 1024
"""The work, in elements, beside which a division by a symbolic size costs nothing."""
_GUESSED_EXTENT = 16
_Block = Any
_Loop = Any


def schedule_kernel(kernel: tirx.PrimFunc, processor: Processor) -> tirx.PrimFunc:
    """Apply the first rule that fits the kernel. If none fits, return the kernel with its plain loops."""
    if written.is_written(kernel):
        return _with_epilogue(kernel, processor)
    for rule in (_Scheduler.schedule_together, _Scheduler.schedule_separately):
        with contextlib.suppress(s_tir.ScheduleError, _RuleDoesNotFit, tvm.error.InternalError):
            scheduler = _Scheduler(kernel, processor)
            return rule(scheduler).with_attrs(dict(kernel.attrs))
    return kernel


def _with_epilogue(kernel: tirx.PrimFunc, processor: Processor) -> tirx.PrimFunc:
    epilogue = written.epilogue_of(kernel)
    if epilogue is None:
        return kernel
    with contextlib.suppress(s_tir.ScheduleError, _RuleDoesNotFit, tvm.error.InternalError):
        return written.with_epilogue(kernel, _Scheduler(epilogue, processor).only_block(written.result_shape(kernel)))
    return written.followed_by(kernel, schedule_kernel(epilogue, processor))


class _RuleDoesNotFit(Exception):
    pass


class _Scheduler:
    """One attempt to schedule a kernel. It starts by inlining every block that it can."""

    def __init__(self, kernel: tirx.PrimFunc, processor: Processor) -> None:
        if not isinstance(kernel.body, s_tir.SBlockRealize):
            raise _RuleDoesNotFit
        self.schedule = s_tir.Schedule(tvm.IRModule({"main": kernel}), error_render_level="none", enable_check=False)
        self._processor = processor
        self._blocks: list[_Block] = []
        for block in self._top_level_blocks():
            if not self._try_inline(block):
                self._blocks.append(block)

    def schedule_together(self) -> tirx.PrimFunc:
        """Compute the producers inside the loops of the last block, a tile or a row at a time."""
        *producers, result = self._blocks
        names = [self._name(block) for block in producers]
        if not self._is_spatial(result):
            raise _RuleDoesNotFit
        if names[-1:] == [SYMBOLIC_PRODUCT_BLOCK]:
            return self._with_tile_loops(producers, result)
        if names[-1:] == [PRODUCT_BLOCK]:
            self._flatten_rows(result, int(self.schedule.get(producers[-1]).annotations["row_axes"]))
            return self._with_tile_loops(producers, result)
        if not any(name.startswith(LANES_BLOCK) for name in names):
            raise _RuleDoesNotFit
        self._schedule_rows(producers, result)
        return self.schedule.mod["main"]

    def only_block(self, shape: Sequence[Size]) -> s_tir.SBlock:
        """Get the elementwise block of this shape, into which all others have been inlined."""
        block = self._blocks[-1]
        has_shape = are_equal(self._sizes(self.schedule.get_loops(block)), shape)
        if len(self._blocks) > 1 or not self._is_spatial(block) or not has_shape:
            raise _RuleDoesNotFit
        return self.schedule.get(block)

    def schedule_separately(self) -> tirx.PrimFunc:
        """Vectorize and parallelize each block in its own loops."""
        for block in self._blocks:
            self._schedule_block(block)
        return self.schedule.mod["main"]

    def _with_tile_loops(self, producers: list[_Block], result: _Block) -> tirx.PrimFunc:
        *staged, product = producers
        for block in staged:
            self._schedule_block(block)
        tiled = TiledProduct(self.schedule.get(product), self.schedule.get(result), self._processor)
        if not tiled.fits:
            raise _RuleDoesNotFit
        return tiled.replace_in(self.schedule.mod["main"])

    def _flatten_rows(self, block: _Block, row_axes: int) -> None:
        """Merge the `row_axes` axes before a block's last axis into one.

        Fusing their loops is not enough: TVM could not tell which rows a tile reads if it spans two lines of an image.
        """
        loops = self.schedule.get_loops(block)
        first_row_axis = len(loops) - 1 - row_axes
        row_shape = self._extents(loops)[first_row_axis:-1]
        index = [tirx.Var("i", "int64") for _ in loops]
        flat_index = [*index[:first_row_axis], ravel_index(index[first_row_axis:-1], row_shape), index[-1]]
        self.schedule.transform_block_layout(block, tirx.IndexMap(index, flat_index, None))

    def _schedule_rows(self, producers: list[_Block], result: _Block) -> None:
        """Compute all blocks of a `reductions` kernel one row at a time, with the rows in parallel."""
        schedule = self.schedule
        result_loops = schedule.get_loops(result)
        first_reduction = next(block for block in producers if self._name(block).startswith(LANES_BLOCK))
        spatial, _ = self._spatial_and_reduction_loops(first_reduction)
        has_lane_axis = not self._name(first_reduction).startswith(TAIL_BLOCK)
        row_axes = len(spatial) - 1 if has_lane_axis else len(spatial)
        row_loops = result_loops[:row_axes]
        reduction_loops = schedule.get_loops(first_reduction)
        has_same_rows = are_equal(self._sizes(row_loops), self._sizes(reduction_loops[:row_axes]))
        if not has_same_rows or len(result_loops) > row_axes + 1:
            raise _RuleDoesNotFit
        work_per_row = self._iterations(reduction_loops[row_axes:])

        for block in reversed(producers):
            schedule.compute_at(block, result_loops[row_axes - 1], preserve_unit_loops=True)
        for block in producers:
            rank = self._output_rank(block)
            if rank > row_axes:
                # The block now has the row loops, then a loop for each of its axes, and then its reduction loops.
                loops = schedule.get_loops(block)
                last_axis = loops[row_axes + rank - 1]
                schedule.reorder(*loops[row_axes + rank :], last_axis)
                self._vectorize(last_axis, block)
        if self._output_rank(result) > row_axes:
            self._vectorize(schedule.get_loops(result)[-1], result)
        self._parallelize(row_loops, work_per_row)

    def _schedule_block(self, block: _Block) -> None:
        """Vectorize a block's innermost spatial loop, and parallelize the outer ones."""
        schedule = self.schedule
        loops = schedule.get_loops(block)
        spatial, reduction = self._spatial_and_reduction_loops(block)
        iterations = self._iterations(loops)
        if not spatial or len(loops) != len(schedule.get(block).iter_vars):
            return
        long_loops = [loop for loop in spatial if self._extent(loop) > 1]
        *outer, innermost = long_loops or spatial[-1:]
        chunk = 4 * self._lanes(block)
        if self._iterations(outer) < 4 and self._divides(chunk, innermost):  # Too few iterations for the threads.
            chunks, innermost = schedule.split(innermost, [None, chunk])
            outer.append(chunks)
        schedule.reorder(*outer, *reduction, innermost)
        # Only adjacent loops can be fused, so this includes the loops of extent 1 that lie between those in `outer`.
        parallel = self._loops_outside(block, reduction[0] if reduction else innermost)
        self._vectorize(innermost, block)
        self._parallelize(parallel, iterations // self._iterations(parallel) * self._cost_per_element(block))

    def _vectorize(self, loop: _Loop, block: _Block) -> None:
        """Vectorize a loop with a whole, half or quarter vector, whichever first divides its extent.

        Any other extent is left to LLVM, which can finish a loop with narrower vectors.
        """
        if self._dtype(block) == "bfloat16":  # TVM cannot store a bfloat16 vector that repeats one value.
            return
        lanes = self._lanes(block)
        for width in (lanes, lanes // 2, lanes // 4):
            if width > 1 and self._divides(width, loop):
                _, inner = self.schedule.split(loop, [None, width])
                self.schedule.vectorize(inner)
                return

    def _parallelize(self, loops: Sequence[_Loop], work_per_iteration: int) -> None:
        """Run the outer loops in parallel. Fuse only enough to share the work evenly, since each costs a division."""
        iterations = self._iterations(loops)
        is_small = iterations <= 1 or iterations * work_per_iteration < MIN_PARALLEL_WORK
        if is_small and is_static(*self._sizes(loops)):
            return
        fused = []
        for loop in loops:
            fused.append(loop)
            numbers = list(filter(is_static, self._sizes(fused)))
            tasks = math.prod(numbers)  # A symbolic size may be 1, though two seldom are.
            is_division_felt = len(fused) - len(numbers) > 1 and work_per_iteration < _MIN_WORK_PER_DIVISION
            if tasks % 16 == 0 or tasks > 64 or is_division_felt:
                break
        self.schedule.parallel(self.schedule.fuse(*fused))

    def _try_inline(self, block: _Block) -> bool:
        """Inline a block into its consumers, if that is allowed. Return whether it was inlined."""
        if self._name(block).startswith(STAGED_BLOCK) or not self._is_spatial(block):
            return False
        try:
            self.schedule.compute_inline(block)
        except s_tir.ScheduleError:  # The block writes an output.
            return False
        return True

    def _top_level_blocks(self) -> list[_Block]:
        blocks = list(self.schedule.get_child_blocks(self.schedule.get_sblock("root")))
        if not blocks or not all(self.schedule.get(block).iter_vars for block in blocks):
            raise _RuleDoesNotFit
        return blocks

    def _name(self, block: _Block) -> str:
        return str(self.schedule.get(block).name_hint)

    def _spatial_flags(self, block: _Block) -> list[bool]:
        """Say for each axis of a block whether it is spatial, as opposed to a reduction."""
        return [variable.iter_type == tirx.IterVar.DataPar for variable in self.schedule.get(block).iter_vars]

    def _is_spatial(self, block: _Block) -> bool:
        return all(self._spatial_flags(block))

    def _spatial_and_reduction_loops(self, block: _Block, outer: int = 0) -> tuple[list[_Loop], list[_Loop]]:
        """Sort a block's own loops, which follow so many `outer` ones."""
        pairs = list(zip(self.schedule.get_loops(block)[outer:], self._spatial_flags(block), strict=False))
        spatial = [loop for loop, is_spatial in pairs if is_spatial]
        reduction = [loop for loop, is_spatial in pairs if not is_spatial]
        return spatial, reduction

    def _loops_outside(self, block: _Block, inner: _Loop) -> list[_Loop]:
        """Return the loops of `block` that enclose `inner`."""
        loops = list(self.schedule.get_loops(block))
        statement = self.schedule.get(inner)
        depth = next(depth for depth, loop in enumerate(loops) if self.schedule.get(loop).same_as(statement))
        return loops[:depth]

    def _sizes(self, loops: Sequence[_Loop]) -> tuple[Size, ...]:
        return sizes_of(self.schedule.get(loop).extent for loop in loops)

    def _divides(self, factor: int, loop: _Loop) -> bool:
        (size,) = self._sizes([loop])
        return is_static(size) and size % factor == 0

    def _extent(self, loop: _Loop) -> int:
        """Get a loop's extent, or a guess if it is symbolic."""
        (size,) = self._sizes([loop])
        if not is_static(size):
            return _GUESSED_EXTENT
        if size <= 0:
            raise _RuleDoesNotFit
        return int(size)

    def _extents(self, loops: Sequence[_Loop]) -> list[int]:
        return [self._extent(loop) for loop in loops]

    def _iterations(self, loops: Sequence[_Loop]) -> int:
        return math.prod(self._extents(loops))

    def _output_rank(self, block: _Block) -> int:
        return len(self.schedule.get(block).writes[0].region)

    def _lanes(self, block: _Block) -> int:
        return self._processor.lanes(self._dtype(block))

    def _dtype(self, block: _Block) -> str:
        return str(self.schedule.get(block).writes[0].source.dtype)

    def _cost_per_element(self, block: _Block) -> int:
        if self._name(block).startswith(WINDOW_BLOCK):
            return 4
        return max(len(self.schedule.get(block).reads), 1)
