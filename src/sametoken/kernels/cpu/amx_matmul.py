"""Multiplies an unpacked chunk with AMX.

Every run of inputs has its own scales, so each AMX product covers one run, and its integers go through memory to the
vector registers, where the chains of floats are. That path takes hundreds of cycles. So while a tile of rows takes its
integers from the scratch, AMX replaces them with those of the next tile.
"""

from ..constants import PANEL
from ..language.cpu import amx
from ..language.cpu.integers import as_row, in_order, scaled_sum
from ..language.cpu.target import TILE_ROWS
from ..language.cpu.tiles import Tile, add_outer, load_tile, store_tile, with_tile
from ..language.pointers import Floats, Ints, as_floats
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, load_words, store
from ..layouts import MAX_FACTORS, Layout
from ..readers import STEPS
from .mma_chunks import FACTORS, ChunkProduct, fetch_words, unpacker
from .staging import INPUT_SCALE, INPUT_WORDS, negated_sums_of
from .walk import tile_rows

NAME, CHUNK_GROUPS = "amx", 8

_DOTS = CHUNK_GROUPS * (FACTORS + MAX_FACTORS * PANEL)  # after the chunk, as [run][row][output]
_RUN_WORDS = TILE_ROWS * PANEL
_CONFIG = _DOTS + 2 * CHUNK_GROUPS * _RUN_WORDS
SCRATCH_FLOATS = _CONFIG + amx.CONFIG_WORDS


@inline
def _unchanged(even: Vec, odd: Vec) -> tuple[Vec, Vec]:
    return even, odd


@inline
def _factors(line: Ints) -> Tile:
    return as_row(load_words(line), load_words(line + LANES))


@inline
def _store_dots(scratch: Ints, run: int) -> None:
    amx.store_product(run, scratch + (_DOTS + run * _RUN_WORDS))


@inline
def _end() -> None:
    amx.release_tiles()


def chunk_product(kind: Layout) -> ChunkProduct:
    group_runs, run_steps, has_minimum = kind.num_runs, STEPS // kind.num_runs, bool(kind.minimum)
    run_words = -(-kind.num_words // (kind.num_groups * group_runs))
    unpacked_words, negated_sums = FACTORS + kind.num_factors * PANEL, negated_sums_of(kind)

    @inline
    def begin(scratch: Ints, num_rows: int) -> None:
        """AMX always takes as many rows as the last tile has. No tile has more, so it reads no row past the end."""
        num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
        amx.configure_tiles(scratch + _CONFIG, tile_rows(0, num_rows, num_tiles - 1, TILE_ROWS)[1], run_steps)

    @inline
    def start_dots(x: Floats, x_stride: int, scratch: Ints, run: int) -> None:
        group, step = run // group_runs, run % group_runs * run_steps
        codes = scratch + (group * unpacked_words + step * PANEL)
        amx.start_product(run, x + (group * x_stride + step), INPUT_WORDS, codes)

    @inline
    def add_links(sums: Tile, x: Floats, x_stride: int, scratch: Ints, run: int) -> Tile:
        group, within = run // group_runs, run % group_runs
        inputs, scales = x + group * x_stride, scratch + (group * unpacked_words + FACTORS + within * PANEL)
        dots = load_tile(sums, as_floats(scratch + (_DOTS + run * _RUN_WORDS)), PANEL)
        sums = scaled_sum(sums, dots, inputs + INPUT_SCALE, INPUT_WORDS, _factors(scales))
        if has_minimum:
            sums = add_outer(sums, inputs + (negated_sums + within), INPUT_WORDS, _factors(scales + group_runs * PANEL))
        return sums

    @inline
    def multiply_tile(
        zeros: Tile,
        x: Floats,
        next_x: Floats,
        has_next: bool,
        x_stride: int,
        scratch: Ints,
        num_runs: int,
        y: Floats,
        stride: int,
        is_first: bool,
        ahead: Ints,
        share: int,
    ) -> None:
        sums = zeros if is_first else load_tile(zeros, y, stride)
        for run in range(num_runs):
            ahead = fetch_words(ahead, share)
            if has_next:
                start_dots(next_x, x_stride, scratch, run)
            sums = in_order(add_links(sums, x, x_stride, scratch, run))
            if has_next and run:
                _store_dots(scratch, run - 1)
        store_tile(y, stride, sums)

    @inline
    def multiply(
        num_rows: int,
        x: Floats,
        x_stride: int,
        scratch: Ints,
        num_groups: int,
        y: Floats,
        stride: int,
        is_first: bool,
        ahead: Ints,
    ) -> None:
        num_tiles, num_runs = (num_rows + TILE_ROWS - 1) // TILE_ROWS, num_groups * group_runs
        share = (run_words + num_tiles - 1) // num_tiles
        for run in range(num_runs):
            start_dots(x, x_stride, scratch, run)
            if run:
                _store_dots(scratch, run - 1)
        for tile in range(num_tiles):
            _store_dots(scratch, num_runs - 1)
            row, height = tile_rows(0, num_rows, tile, TILE_ROWS)
            inputs = (x + row * INPUT_WORDS, x + (row + height) * INPUT_WORDS, tile + 1 < num_tiles, x_stride)
            outputs, fetched = (y + row * stride, stride, is_first), ahead + tile * num_runs * share
            with_tile(height, multiply_tile, (*inputs, scratch, num_runs, *outputs, fetched, share))

    return ChunkProduct(begin, unpacker(kind, unpacked_words, _unchanged, store), multiply, _end)
