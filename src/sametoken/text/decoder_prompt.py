"""The tokens that an encoder-decoder's generation config dictates."""

from dataclasses import dataclass

from ..loader.config import Config


@dataclass(frozen=True)
class DecoderTokens:
    start: int
    forced_first: int | None
    forced_last: int | None  # in place of the last token that there is room for
    forbidden: tuple[int, ...]

    @classmethod
    def read(cls, config: Config, vocab_size: int, eos_token_ids: frozenset[int]) -> "DecoderTokens":
        def checked(key: str, value: object) -> int:
            if type(value) is int and 0 <= value < vocab_size:
                return value
            return config.refuse(f"{key} must be a token id, not {value!r}")

        def optional(key: str) -> int | None:
            value = config.get(key)
            return None if value in (None, []) else checked(key, value[0] if isinstance(value, list) else value)

        words = (each for each in config.items("bad_words_ids") if isinstance(each, list) and len(each) == 1)
        return cls(
            checked("decoder_start_token_id", config.get("decoder_start_token_id", config.get("bos_token_id"))),
            optional("forced_bos_token_id"),
            optional("forced_eos_token_id"),
            tuple(sorted({checked("each of bad_words_ids", token) for (token,) in words} - eos_token_ids)),
        )
