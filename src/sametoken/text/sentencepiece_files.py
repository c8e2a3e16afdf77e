"""Tokenizers that ship only SentencePiece files. That library splits the text, and a `tokenizers` core has the rest."""

import hashlib
from pathlib import Path
from typing import Any

import tokenizers

from ..errors import ModelError
from ..loader.checkpoint import Checkpoint
from ..loader.config import Config

_FILES = {
    "marian": ("source.spm", "target.spm"),
    "mbart": ("sentencepiece.bpe.model",) * 2,
    "mt5": ("spiece.model",) * 2,
    "t5": ("spiece.model",) * 2,
}
_END, _UNKNOWN = "</s>", "<unk>"


def has_only_sentencepiece(checkpoint: Checkpoint) -> bool:
    has_definition = (checkpoint.vocabulary_location / "tokenizer.json").exists()
    return checkpoint.config.get("model_type") in _FILES and not has_definition


class SentencePieces:
    def __init__(self, checkpoint: Checkpoint, settings: Config, named_tokens: dict[str, str]) -> None:
        """`settings` holds the special tokens too."""
        import sentencepiece  # slow to import

        self._kind = checkpoint.config.text("model_type")
        files = [_read(checkpoint.vocabulary_location / name) for name in _FILES[self._kind]]
        self.digest = hashlib.sha256(b"".join(files)).digest()
        self._source, self._target = (sentencepiece.SentencePieceProcessor(model_proto=each) for each in files)
        for name, token in (("eos_token", _END), ("unk_token", _UNKNOWN), ("pad_token", "<pad>")):
            named_tokens.setdefault(name, token)
        self.definition = str(self._core(checkpoint, settings).to_str())

    def split(self, text: str, *, is_output: bool) -> list[str]:
        """Marian takes a language's code, such as >>fr<<, at the start."""
        code = []
        if self._kind == "marian" and text.startswith(">>") and "<<" in text:
            end = text.index("<<") + 2
            code, text = [text[:end]], text[end:]
        return [*code, *(self._target if is_output else self._source).encode(text, out_type=str)]

    def _core(self, checkpoint: Checkpoint, settings: Config) -> tokenizers.Tokenizer:
        pieces = self._source.id_to_piece(list(range(self._source.get_piece_size())))
        added = [each["content"] if isinstance(each, dict) else each for each in _extra_tokens(settings)]
        template = ["$A", _END]
        if self._kind == "marian":
            ids, added = dict((vocab := checkpoint.read_json("vocab.json")).values), []
            for token in (token for token, number in ids.items() if type(number) is not int or number < 0):
                vocab.refuse(f"the id of {token!r} must be a whole number, not {ids[token]!r}")
        elif self._kind == "mbart":  # fairseq's ids, and then the languages' codes
            language = settings.text("src_lang", "en_XX")
            if language not in added:
                settings.refuse(f"the special tokens do not list the language {language}")
            added = [*(each for each in added if each != "<mask>"), "<mask>"]
            ids = _numbered(["<s>", "<pad>", _END, _UNKNOWN, *pieces[3:], *added])
            kind = settings.text("tokenizer_class", checkpoint.config.text("tokenizer_class", ""))
            template = [language, *template] if "50" in kind else [*template, language]
        else:
            added = [f"<extra_id_{number}>" for number in reversed(range(int(settings.number("extra_ids", 100))))]
            ids = _numbered([*pieces, *added])
        if not {_END, _UNKNOWN} <= ids.keys():
            raise ModelError(f"the vocabulary of {checkpoint.name} is missing, or lacks {_END} or {_UNKNOWN}")
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, _UNKNOWN))
        core.add_special_tokens([each for each in (*added, "<s>") if each in ids])
        marks = [(each, ids[each]) for each in template if each != "$A"]
        core.post_processor = tokenizers.processors.TemplateProcessing(template, None, marks)
        core.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.Metaspace(), tokenizers.decoders.ByteFallback()]
        )
        return core


def _extra_tokens(settings: Config) -> list[Any]:
    return settings.items("additional_special_tokens") or settings.items("extra_special_tokens")


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _read(path: Path) -> bytes:
    if not path.exists():
        raise ModelError(f"{path.parent} has neither tokenizer.json nor {path.name}")
    return path.read_bytes()
