"""Recurrent layers. A task takes one sequence through all its steps, token by token, as `ScanPlan` lists them.

A chunked scan would round differently at each chunking. This one does the same arithmetic for a token wherever it
comes from, and is cheap because a task's share of the state stays in the nearest cache.

A step reads the state where the last one left it and writes it to its own target, which is how a snapshot is taken or
resumed without a copy. A draft token's target is the thread's scratch.

Each lane keeps to its own columns of the state, so a GPU needs no barrier.

Order: a convolution is one chain of fused multiply-adds from its bias, the oldest input first. `key @ S` and
`query @ S` are each one chain over the key dimension, ascending. Vectors run across channels or values.
"""

from typing import Any, TypeAlias

from .constants import NO_SLOT
from .functions import clamp, exp, softplus
from .language.compiler import Kernel
from .language.cuda.blocks import float_registers
from .language.loops import burst, burst_size, unrolled_by
from .language.partial import store_first
from .language.pointers import Floats, Ints, prefetch
from .language.primitive import inline
from .language.sharing import prange, quotient
from .language.vectors import LANES, Vec, fma, load, splat, store_private
from .reductions import load_or

CHANNELS_PER_TASK = 512
VALUE_BLOCK = 2 * LANES
_TAPS_BURST, _KEYS_BURST = 2, 16
_STEPS_AHEAD = 3  # of the inputs that are fetched. Rows lie too far apart for the CPU's own prefetcher

Slots: TypeAlias = Any
"""A task's share of the state in slot 0, the slots' stride, and the thread's scratch."""


@Kernel
def discretize(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    a_log: Floats,
    dt_bias: Floats,
    num_heads: int,
    lowest: float,
    highest: float,
) -> None:
    for row in range(start, stop):
        for k in prange(0, num_heads, LANES):
            rate = exp(load(a_log + k))
            dt = clamp(softplus(load(x + (row * x_stride + k)) + load(dt_bias + k)), splat(lowest), splat(highest))
            store_first(y + (row * y_stride + k), exp(0.0 - rate * dt), num_heads - k)
            store_private(y + (row * y_stride + num_heads + k), dt)


@Kernel
def write_log(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    logged: Ints,
    x: Floats,
    x_stride: int,
    width: int,
    log: Floats,
    entry_stride: int,
    slot_stride: int,
) -> None:
    """Items are draft tokens."""
    for index in range(start, stop):
        row, slot, entry = logged[3 * index], logged[3 * index + 1], logged[3 * index + 2]
        for k in prange(0, width, LANES):
            store_private(log + (slot * slot_stride + entry * entry_stride + k), load(x + (row * x_stride + k)))


@inline
def _target(slots: Slots, slot: int) -> Floats:
    states, slot_stride, scratch = slots
    return scratch if slot == NO_SLOT else states + slot * slot_stride


@inline
def _source(slots: Slots, slot: int, size: int) -> Floats:
    state = _target(slots, slot)
    for k in range(0, size if slot == NO_SLOT else 0, LANES):
        store_private(state + k, splat(0.0))
    return state


@inline
def _input(origin: int, x: Floats, stride: int, log: Floats, entry_stride: int) -> Floats:
    return x + origin * stride if origin >= 0 else log + (-1 - origin) * entry_stride


@inline
def _fetch(values: Floats, count: int) -> None:
    for k in range(0, count, LANES):
        prefetch(values + k)


@inline
def _convolve(operands: Any, num_kept: int) -> Vec:
    """One vector of channels. Its inputs move one place on, from `old` to `new`, which may be the same."""
    old, new, newest, total, weight, stride = operands
    last, newest_weight = num_kept - 1, load(weight + num_kept * stride)
    if not num_kept:
        return fma(newest, newest_weight, total)
    following, weights = float_registers(_TAPS_BURST), float_registers(_TAPS_BURST)
    current, last_weight = load(old), load(weight + last * stride)
    for first in range(0, last, burst_size(_TAPS_BURST)):
        for index in burst(_TAPS_BURST):
            tap = min(first + index, last - 1) if index else first
            following[index], weights[index] = load(old + (tap + 1) * LANES), load(weight + tap * stride)
        for index in burst(_TAPS_BURST):
            if first + index < last:
                total, current = fma(current, weights[index], total), following[index]
                store_private(new + (first + index) * LANES, current)
    store_private(new + last * LANES, newest)
    return fma(newest, newest_weight, fma(current, last_weight, total))


@Kernel
def causal_conv(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    spans: Ints,
    steps: Ints,
    states: Floats,
    slot_stride: int,
    entry_stride: int,
    x: Floats,
    x_stride: int,
    x_log: Floats,
    y: Floats,
    y_stride: int,
    weight: Floats,
    bias: Floats,
    num_channels: int,
    num_kept: int,
) -> None:
    """Items are spans, and a part is CHANNELS_PER_TASK channels. The state is [vector of channels][input][16]."""
    low, high = part * CHANNELS_PER_TASK, min((part + 1) * CHANNELS_PER_TASK, num_channels)
    slots = (states + low * num_kept, slot_stride, scratch)
    for span in range(start, stop):
        old = _source(slots, spans[3 * span + 1], CHANNELS_PER_TASK * num_kept)
        log = x_log + spans[3 * span + 2] * slot_stride
        for step in range(spans[3 * span], spans[3 * span + 3]):
            row, new = steps[2 * step], _target(slots, steps[2 * step + 1])
            inputs = _input(row, x, x_stride, log, entry_stride)
            for k in prange(low, high, LANES):
                prefetch(inputs + (x_stride + k))
                at, newest = (k - low) * num_kept, load_or(inputs, k, num_channels, 0.0)
                operands = (old + at, new + at, newest, load(bias + k), weight + k, num_channels)
                if num_kept == 3:  # the usual sizes need no loop
                    total = _convolve(operands, 3)
                else:
                    total = _convolve(operands, 2) if num_kept == 2 else _convolve(operands, num_kept)
                if row >= 0:
                    store_private(y + (row * y_stride + k), total)
            old = new


@inline
def _update(size: int, start: int, stop: int, update: Any, delta_rule: int, fetched: Any, sums: Any) -> Any:
    """Takes keys `start` to `stop` of a block from `old` to `new`, which may be the same, in bursts of `size`.

    `sums` are the two vectors of the output, and the two of what the state holds for the next key.
    """
    old, new, key, query, next_key, low, high, decay = update
    (ahead, fetches), (low_out, high_out, low_held, high_held) = fetched, sums
    lows, highs = float_registers(_KEYS_BURST), float_registers(_KEYS_BURST)
    keys, queries, next_keys = float_registers(_KEYS_BURST), float_registers(_KEYS_BURST), float_registers(_KEYS_BURST)
    for first in range(start, stop, burst_size(size)):
        for index in burst(size):
            k = first + index
            lows[index], highs[index] = load(old + k * VALUE_BLOCK), load(old + (k * VALUE_BLOCK + LANES))
            keys[index], queries[index], next_keys[index] = key[k], query[k], next_key[k]
        for index in burst(size):
            at = (first + index) * VALUE_BLOCK
            if fetches:
                prefetch(ahead + at)
                prefetch(ahead + (at + LANES))
            low_state, high_state = (
                fma(low, keys[index], lows[index] * decay),
                fma(high, keys[index], highs[index] * decay),
            )
            if delta_rule:
                low_held = fma(low_state, next_keys[index], low_held)
                high_held = fma(high_state, next_keys[index], high_held)
            store_private(new + at, low_state)
            store_private(new + (at + LANES), high_state)
            low_out, high_out = fma(low_state, queries[index], low_out), fma(high_state, queries[index], high_out)
    return low_out, high_out, low_held, high_held


@Kernel
def linear_attention(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    spans: Ints,
    steps: Ints,
    states: Floats,
    slot_stride: int,
    entry_stride: int,
    keys: Floats,
    keys_stride: int,
    keys_log: Floats,
    values: Floats,
    values_stride: int,
    values_log: Floats,
    decays: Floats,
    decays_stride: int,
    decays_log: Floats,
    rates: Floats,
    rates_stride: int,
    rates_log: Floats,
    queries: Floats,
    queries_stride: int,
    y: Floats,
    y_stride: int,
    heads_per_key: int,
    num_key_heads: int,
    key_dim: int,
    value_dim: int,
    delta_rule: int,
) -> None:
    """Items are spans, and a part is a head. Its state is [block of values][key][VALUE_BLOCK].

    What the state holds for the next key is summed while it is written, so a token goes through it once.
    `heads_per_key` consecutive heads share a key, and after the last key comes the first again.
    """
    num_blocks, block_size = (value_dim + VALUE_BLOCK - 1) // VALUE_BLOCK, key_dim * VALUE_BLOCK
    first_key = head // heads_per_key % num_key_heads * key_dim
    num_burst_keys = key_dim - key_dim % burst_size(_KEYS_BURST)
    for item in prange(start * num_blocks, stop * num_blocks, 1):
        span = quotient(item, num_blocks)
        block = item - span * num_blocks
        column, slots = block * VALUE_BLOCK, (states + (head * num_blocks + block) * block_size, slot_stride, scratch)
        old, log = _source(slots, spans[3 * span + 1], block_size), spans[3 * span + 2] * slot_stride
        first_step, last_step, ahead = spans[3 * span], spans[3 * span + 3] - 1, old + block_size
        key = _input(steps[2 * first_step], keys, keys_stride, keys_log + log, entry_stride) + first_key
        low_held = high_held = splat(0.0)
        for k in unrolled_by(_KEYS_BURST, range(key_dim if delta_rule else 0)):
            prefetch(ahead + k * VALUE_BLOCK)
            low_held = fma(load(old + k * VALUE_BLOCK), key[k], low_held)
            high_held = fma(load(old + (k * VALUE_BLOCK + LANES)), key[k], high_held)
        for step in range(first_step, last_step + 1):
            row, new = steps[2 * step], _target(slots, steps[2 * step + 1])
            next_row, later_row = steps[2 * min(step + 1, last_step)], steps[2 * min(step + _STEPS_AHEAD, last_step)]
            next_key = _input(next_row, keys, keys_stride, keys_log + log, entry_stride) + first_key
            if later_row > row >= 0:
                _fetch(keys + (later_row * keys_stride + first_key), key_dim)
                _fetch(queries + (later_row * queries_stride + first_key), key_dim)
                _fetch(values + (later_row * values_stride + head * value_dim + column), VALUE_BLOCK)
            value = _input(row, values, values_stride, values_log + log, entry_stride) + head * value_dim
            decay = splat(_input(row, decays, decays_stride, decays_log + log, entry_stride)[head])
            rate = splat(_input(row, rates, rates_stride, rates_log + log, entry_stride)[head])
            query = queries + (row * queries_stride + first_key) if row >= 0 else key  # a replayed step has no output
            low, high = load_or(value, column, value_dim, 0.0), load_or(value, column + LANES, value_dim, 0.0)
            if delta_rule:
                low, high = low - low_held * decay, high - high_held * decay
            update, zero = (old, new, key, query, next_key, low * rate, high * rate, decay), splat(0.0)
            fetched = (ahead, step == first_step)  # later, the next block would push this one out of the cache
            sums = _update(_KEYS_BURST, 0, num_burst_keys, update, delta_rule, fetched, (zero, zero, zero, zero))
            low_out, high_out, low_held, high_held = _update(
                1, num_burst_keys, key_dim, update, delta_rule, fetched, sums
            )
            if row >= 0:
                out = y + (row * y_stride + head * value_dim + column)
                store_first(out, low_out, value_dim - column)
                store_first(out + LANES, high_out, value_dim - column - LANES)
            old, key = new, next_key
