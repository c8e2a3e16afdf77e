"""What the sampling kernel and its caller agree on.

The kernel has one argument, a *header* of 64-bit integers. All else is found by address, so lists may grow and move.
"""

from typing import Any, TypeAlias

import numpy as np

from .language.addresses import pointer_to

WEIGH, PENALIZE, SCALE, CUT, DRAW, FINISH, NORMALIZE, LIST = PHASES = range(8)
SERIAL_PHASES = (CUT, FINISH, LIST)  # these have one task for each row, and the others one for each part

INPUT, OUTPUT, WORKSPACES, NUM_PARTS, COUNTS = range(5)
"""The header has three addresses, the number of parts of a row, and then each phase's number of items.

Without workspaces, a row has one part and all its phases at once, in the task's scratch.
"""

TASK = np.dtype(
    [
        *((name, np.int64) for name in ("logits", "output_index", "scored_token", "noise_key", "top_k")),
        *((name, np.int64) for name in ("processed", "is_ranked", "num_top", "top")),
        *((name, np.float64) for name in ("repetition", "presence", "frequency", "temperature", "top_p", "min_p")),
        *((name, np.int64) for name in ("adjusted", "mask", "tail")),
        *((name, np.int64) for name in ("tokens", "values", "num_counted", "num_biases", "num_uncounted")),
    ],
    align=True,
)
"""One row to sample from. The input starts with these.

`logits` is an offset in floats. `adjusted` (floats), `mask` (a bit for each token), `tokens` and `values` are offsets
in bytes into the input, or 0 for none. The last two are parallel lists: the distinct tokens of the history's start,
each with its count in the output, and then the biases. `tokens` goes on with the rest of the history, uncounted.
`top` is an offset into the output, with room for `num_top` ids and then as many log-probabilities.
"""

ANSWER = np.dtype([("token", np.int64), ("logprob", np.float64), ("rank", np.int64), ("num_top", np.int64)], align=True)
"""The output starts with one for each task."""

TOO_CLOSE = -3
"""In place of a token: float32 cannot decide the rule of the `tail`, so the caller must."""

Task: TypeAlias = Any
Answer: TypeAlias = Any

tasks_at, answers_at = pointer_to(TASK), pointer_to(ANSWER)
floats_at, doubles_at, ints_at = pointer_to(np.float32), pointer_to(np.float64), pointer_to(np.int32)
