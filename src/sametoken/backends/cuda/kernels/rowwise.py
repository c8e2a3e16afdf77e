"""Operations on one row at a time. All but the norm give each program a tile of ROWS by COLUMNS values."""

import triton
import triton.language as tl

ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)


@triton.jit
def tile(count: tl.tensor, width: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, and which of its values exist."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows.to(tl.int64), columns, (rows < tl.load(count)) & (columns < width)


@triton.jit
def add(
    count: tl.tensor, a: tl.tensor, a_stride: int, b: tl.tensor, b_stride: int, y: tl.tensor, y_stride: int, width: int
) -> None:
    rows, columns, exists = tile(count, width)
    total = tl.load(a + rows * a_stride + columns, exists) + tl.load(b + rows * b_stride + columns, exists)
    tl.store(y + rows * y_stride + columns, total, exists)


@triton.jit
def scale(
    count: tl.tensor, x: tl.tensor, x_stride: int, factor: float, y: tl.tensor, y_stride: int, width: int
) -> None:
    rows, columns, exists = tile(count, width)
    tl.store(y + rows * y_stride + columns, tl.load(x + rows * x_stride + columns, exists) * factor, exists)


@triton.jit
def gather(
    count: tl.tensor, ids: tl.tensor, x: tl.tensor, x_stride: int, y: tl.tensor, y_stride: int, width: int
) -> None:
    rows, columns, exists = tile(count, width)
    sources = tl.load(ids + rows, rows < tl.load(count), 0).to(tl.int64)
    tl.store(y + rows * y_stride + columns, tl.load(x + sources * x_stride + columns, exists).to(tl.float32), exists)


@triton.jit
def im2col(
    count: tl.tensor, x: tl.tensor, x_stride: int, num_inputs: int, step: int, y: tl.tensor, y_stride: int, width: int
) -> None:
    rows, columns, exists = tile(count, width)
    sources, is_inside = rows * step + columns // (width // 3) - 1, exists
    is_inside &= (sources >= 0) & (sources < num_inputs)
    values = tl.load(x + sources * x_stride + columns % (width // 3), is_inside, 0.0)
    tl.store(y + rows * y_stride + columns, values, exists)


@triton.jit
def _activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        y = x / (1.0 + tl.exp(-x))
    elif KIND == "gelu":
        y = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = x / (1.0 + tl.exp(-1.5957691216057308 * x * (1.0 + 0.044715 * x * x)))
    elif KIND == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif KIND == "square":
        y = x * x
    else:
        tl.static_assert(KIND == "log10")
        y = tl.log(tl.where(x > 1e-10, x, 1e-10)) * 0.4342944819032518
    return y


@triton.jit
def activate(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    factor: tl.tensor | None,
    factor_stride: int,
    y: tl.tensor,
    y_stride: int,
    width: int,
    KIND: tl.constexpr,
) -> None:
    rows, columns, exists = tile(count, width)
    result = _activation(tl.load(x + rows * x_stride + columns, exists), KIND)
    if factor is not None:
        result *= tl.load(factor + rows * factor_stride + columns, exists)
    tl.store(y + rows * y_stride + columns, result, exists)


@triton.jit
def rope_angles(
    count: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, factor: float, y: tl.tensor, stride: int, width: int
) -> None:
    """Each row's cosines, then its sines. The angle is rounded to float32 first, as it was in training."""
    rows, columns, exists = tile(count, width)
    position = tl.load(positions + rows, rows < tl.load(count), 0).to(tl.float32)
    angle = (position * tl.load(frequencies + columns % (width // 2))).to(tl.float64)
    values = tl.where(columns < width // 2, tl.cos(angle), tl.sin(angle)).to(tl.float32)
    tl.store(y + rows * stride + columns, values * factor, exists)


@triton.jit
def rope(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    angles: tl.tensor,
    angles_stride: int,
    y: tl.tensor,
    y_stride: int,
    width: int,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
) -> None:
    rows, columns, exists = tile(count, width)
    place = columns % HEAD_DIM
    is_first, is_turned = place < NUM_PAIRS, exists & (place < 2 * NUM_PAIRS)
    source, cosines = x + rows * x_stride + columns, angles + rows * angles_stride + place % NUM_PAIRS
    own, partner = tl.load(source, exists), tl.load(source + tl.where(is_first, NUM_PAIRS, -NUM_PAIRS), is_turned, 0.0)
    cos, sin = tl.load(cosines, is_turned, 1.0), tl.load(cosines + NUM_PAIRS, is_turned, 0.0)
    tl.store(y + rows * y_stride + columns, own * cos + tl.where(is_first, -partner, partner) * sin, exists)


@triton.jit
def normalize(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    y: tl.tensor,
    y_stride: int,
    weight: tl.tensor,
    bias: tl.tensor | None,
    epsilon: float,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Order: a program holds one group of WIDTH values of one row, and sums them in the tree that was compiled."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if row >= tl.load(count):
        return
    columns, exists = tl.program_id(1) * WIDTH + lanes, lanes < WIDTH
    values = tl.load(x + row * x_stride + columns, exists, 0.0)
    if CENTERED:
        values = tl.where(exists, values - tl.sum(values) / WIDTH, 0.0)
    result = values / tl.sqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + lanes, exists)
    if bias is not None:
        result += tl.load(bias + lanes, exists)
    tl.store(y + row * y_stride + columns, result, exists)
