"""Optional dependencies."""

from importlib.util import find_spec

from ..errors import MissingExtraError


def require_extra(subject: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingExtraError(f"{subject} needs {', '.join(missing)}: install sametoken with its `{extra}` extra")
