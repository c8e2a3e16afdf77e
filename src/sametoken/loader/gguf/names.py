"""What the names of GGUF files say: which are splits of one model, and how each is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from ...errors import ModelError

DEFAULT_TAG = "Q4_K_M"

_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
# These are published beside a model. Some models have "imatrix" before their type.
_NOT_MODELS = re.compile(r"mmproj|(^|[-_.])imatrix$|^(imatrix|mtp|dflash|dspark|eagle3)[-_]", re.IGNORECASE)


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


def choose(place: str, names: list[str], tag: str | None) -> str:
    """Among the paths in a folder or repository. A tag may be one of them."""
    if tag in names:
        return tag
    models = model_files(names)
    found = models if tag is None and len(models) == 1 else _matching(models, tag or DEFAULT_TAG)
    if len(found) == 1:
        return found[0]
    if not models:
        raise ModelError(f"{place} has no GGUF model")
    raise ModelError(
        f"{place} has {'several' if found else 'no'} {tag or DEFAULT_TAG} file{'s' if found else ''}. Choose one of"
        f" these with '{place}:' and its name, or the end of it: {', '.join(found or models)}"
    )


def _matching(models: list[str], tag: str) -> list[str]:
    """The names that end with the tag, or else those that have it between hyphens or dots. "UD-" variants come last."""
    start = rf"(^|[-_./]){re.escape(split_names(tag)[0])}"
    for end in (r"(-00001-of-[0-9]{5})?(\.gguf)?$", "[-.]"):
        if found := [name for name in models if re.search(start + end, name, re.IGNORECASE)]:
            return [name for name in found if f"-UD-{tag}".lower() not in name.lower()] or found
    return []
