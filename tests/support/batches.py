"""Padded tensors, as transformers' users have them."""

import torch

from tests.support.checkpoints import EOS


def padded(rows, side="left", pad_id=EOS):
    width = max(map(len, rows))
    ids, mask = [], []
    for row in rows:
        at, count = {"left": 0, "middle": len(row) // 2, "right": len(row)}[side], width - len(row)
        ids.append(row[:at] + [pad_id] * count + row[at:])
        mask.append([1] * at + [0] * count + [1] * (len(row) - at))
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def new_tokens(sequences, inputs):
    """Each row's output, through its first end token."""
    rows = sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]
