"""What the names of GGUF files say: which are splits of one model, and how each is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ...errors import ModelError

DEFAULT_TAG = "Q4_K_M"

_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_NOT_MODELS = re.compile(r"(^|[-_.])(mmproj|imatrix)([-_.]|$)|^mtp-", re.IGNORECASE)  # they are published beside one


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_names(name: str) -> list[str]:
    """All the splits that a file is one of, in order. A whole file is its only split."""
    if not (found := _SPLIT.fullmatch(name)) or not 0 < int(found[2]) <= int(found[3]):
        return [name]
    return [f"{found[1]}-{number:05}-of-{found[3]}{found[4]}" for number in range(1, int(found[3]) + 1)]


def model_files(names: Iterable[str]) -> list[str]:
    """The first split of each GGUF model among these paths."""
    models = (name for name in names if is_gguf(name) and not _NOT_MODELS.search(PurePosixPath(name).stem))
    return sorted({split_names(name)[0] for name in models})


def matching(models: Iterable[str], tag: str) -> list[str]:
    """A tag is a file's path, or the end of its name. One that has it bare goes before one with "UD-" in front."""
    ending = re.compile(rf"(^|[-_./]){re.escape(split_names(tag)[0])}(-00001-of-[0-9]{{5}})?(\.gguf)?$", re.IGNORECASE)
    found = [name for name in models if ending.search(name)]
    if tag in found:
        return [tag]
    return [name for name in found if f"-UD-{tag}".lower() not in name.lower()] or found


def choose(place: str, models: list[str], tag: str | None) -> str:
    """Of the `model_files` in a folder or repository."""
    found = models if tag is None and len(models) == 1 else matching(models, tag or DEFAULT_TAG)
    if len(found) == 1:
        return found[0]
    if not models:
        raise ModelError(f"{place} has no GGUF model")
    raise ModelError(
        f"{place} has {'several' if found else 'no'} {tag or DEFAULT_TAG} file{'s' if found else ''}. Choose one of"
        f" these with '{place}:' and its name, or the end of it: {', '.join(found or models)}"
    )
