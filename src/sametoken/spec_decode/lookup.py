"""Drafts by copying what followed the same tokens before: in the sequence, its encoder's text, or an earlier output.

Only outputs with the sequence's cache salt count. All salts share one store, whose size is fixed.
"""

from collections import deque
from collections.abc import Sequence

from ..engine.encoder_input import SourceText
from ..engine.sequence import TokenSequence
from .drafter import Draft

_KEY_LENGTHS = (4, 2, 1)
_MAX_OCCURRENCES = 6  # the latest ones of each key
_MAX_MATCH = 24
_LEAST_ACCEPT_PROB = 0.1  # of a draft being right so far, for it to be continued
_STORE_TOKENS = 16384  # in each of the store's two generations
_TEXT_STRIDE = 1 << 32
_KEPT_INDEXES = 4  # of sequences that have ended, for a conversation's next turn

_Occurrence = tuple[list[int], int]  # a text, and the index that follows a key in it
_Key = tuple[bytes | int, ...]  # a cache salt, and some tokens


class _Index:
    """It holds places as tuples of integers, which the garbage collector ignores. It would pause long over lists."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._texts: list[list[int]] = []
        self._places: dict[_Key, tuple[int, ...]] = {}

    def add(self, salt: bytes, text: list[int], start: int) -> None:
        if not self._texts or self._texts[-1] is not text:
            self._texts.append(text)
        self.num_tokens += len(text) - start
        offset = (len(self._texts) - 1) * _TEXT_STRIDE
        for index in range(start, len(text)):
            for length in _KEY_LENGTHS:
                if index >= length:
                    key: _Key = (salt, *text[index - length : index])
                    self._places[key] = (*self._places.get(key, ())[1 - _MAX_OCCURRENCES :], offset + index)

    def find(self, key: _Key) -> list[_Occurrence]:
        return [(self._texts[place // _TEXT_STRIDE], place % _TEXT_STRIDE) for place in self._places.get(key, ())]


class _OwnIndex(_Index):
    """Of one sequence, or of each in turn that continues it."""

    def __init__(self, salt: bytes) -> None:
        super().__init__()
        self.salt = salt
        self.text: list[int] = []

    def catch_up(self, tokens: list[int]) -> None:
        self.text += tokens[self.num_tokens :]
        self.add(self.salt, self.text, self.num_tokens)


class LookupDrafter:
    is_free = True

    def __init__(self, *, keeps_outputs: bool) -> None:
        self._keeps_outputs = keeps_outputs
        self._own: dict[TokenSequence, _OwnIndex] = {}
        self._sources: dict[TokenSequence, _Index] = {}
        self._kept: deque[_OwnIndex] = deque(maxlen=_KEPT_INDEXES if keeps_outputs else 0)
        self._store = (_Index(), _Index())  # the older is dropped when the newer is full

    def extend(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            tokens = draft.sequence.token_ids
            matches = [
                (_match_length(tokens, *occurrence), *occurrence) for occurrence in self._occurrences(draft.sequence)
            ]
            prob = 1.0
            while draft.is_open and matches and prob > _LEAST_ACCEPT_PROB:
                matches = _add_token(draft, self._own[draft.sequence].text, matches)
                prob *= draft.confidences[-1]
            draft.limit = len(draft.tokens)

    def extend_seconds(self, num_drafts: int, context: float) -> float:
        return 0.0

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        return 0.0

    def release(self, sequence: TokenSequence) -> None:
        self._sources.pop(sequence, None)
        if own := self._own.pop(sequence, None):
            self._kept.append(own)
        num_output = min(len(sequence) - sequence.num_prompt_tokens, _STORE_TOKENS)
        if self._keeps_outputs and num_output:
            if self._store[1].num_tokens + num_output > _STORE_TOKENS:
                self._store = (self._store[1], _Index())
            text = sequence.token_ids[-num_output - _MAX_MATCH :]
            self._store[1].add(sequence.cache_salt, text, len(text) - num_output)

    def clear(self) -> None:
        self._kept.clear()
        self._store = (_Index(), _Index())

    def _index_to_continue(self, sequence: TokenSequence) -> _OwnIndex:
        for kept in self._kept:
            if kept.salt == sequence.cache_salt and sequence.token_ids[: kept.num_tokens] == kept.text:
                self._kept.remove(kept)
                return kept
        return _OwnIndex(sequence.cache_salt)

    def _occurrences(self, sequence: TokenSequence) -> list[_Occurrence]:
        """Where the longest key that ends the sequence has occurred, the most relevant last."""
        own = self._own.get(sequence) or self._own.setdefault(sequence, self._index_to_continue(sequence))
        own.catch_up(sequence.token_ids)
        if not (source := self._sources.get(sequence)):
            source = self._sources[sequence] = _Index()
            if isinstance(sequence.encoder_input, SourceText):
                source.add(sequence.cache_salt, sequence.encoder_input.token_ids, 0)
        for length in _KEY_LENGTHS:
            key: _Key = (sequence.cache_salt, *sequence.token_ids[-length:])
            if occurrences := [occurrence for index in (*self._store, source, own) for occurrence in index.find(key)]:
                return occurrences
        return []


def _match_length(tokens: list[int], text: list[int], index: int) -> int:
    length, limit = 0, min(_MAX_MATCH, index, len(tokens))
    while length < limit and tokens[-1 - length] == text[index - 1 - length]:
        length += 1
    return length


def _add_token(
    draft: Draft, own: list[int], matches: list[tuple[int, list[int], int]]
) -> list[tuple[int, list[int], int]]:
    """The occurrences vote, by their match length squared. Returns those that agree with the winner, one token on."""
    # A copy that reaches the end of its own sequence goes on into the draft tokens, so a loop keeps looping.
    followers = [text[index] if index < len(text) else draft.tokens[index - len(own)] for _, text, index in matches]
    votes: dict[int, int] = {}
    for token, (length, _, _) in zip(reversed(followers), reversed(matches), strict=True):
        votes[token] = votes.get(token, 0) + length * length
    winner = max(votes, key=votes.__getitem__)
    agreeing = [match for match, token in zip(matches, followers, strict=True) if token == winner]
    evidence = max(length for length, _, _ in agreeing) + len(agreeing) - 1
    draft.tokens.append(winner)
    draft.confidences.append(votes[winner] / sum(votes.values()) * evidence / (evidence + 2.5))
    return [(length + 1, text, index + 1) for length, text, index in agreeing if text is own or index + 1 < len(text)]
