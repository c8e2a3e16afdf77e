"""Drafts by copying: what followed the last time that the sequence ended as it does now."""

from collections.abc import Mapping

from ..runtime.sequence import TokenSequence

_MATCH_LENGTHS = (5, 3)


class _Index:
    def __init__(self) -> None:
        self._num_indexed = 0
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the index after its latest occurrence

    def find(self, tokens: list[int]) -> int | None:
        for end in range(self._num_indexed, len(tokens)):
            for length in _MATCH_LENGTHS:
                if end >= length:
                    self._follower[tuple(tokens[end - length : end])] = end
        self._num_indexed = len(tokens)
        matches = (self._follower.get(tuple(tokens[-length:])) for length in _MATCH_LENGTHS)
        return next((index for index in matches if index is not None), None)


class LookupDrafter:
    def __init__(self) -> None:
        self._indices: dict[TokenSequence, _Index] = {}

    def propose(self, limits: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        proposals = {}
        for sequence, limit in limits.items():
            start = self._indices.setdefault(sequence, _Index()).find(sequence.token_ids)
            if start is not None:
                source = sequence.token_ids[start : start + limit]
                proposals[sequence] = [source[i % len(source)] for i in range(limit)]  # a loop goes on looping
        return proposals

    def release(self, sequence: TokenSequence) -> None:
        self._indices.pop(sequence, None)

    def clear(self) -> None:
        """Nothing outlives its sequence."""
