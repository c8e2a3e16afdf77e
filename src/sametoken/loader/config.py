"""A checkpoint's JSON files, read with their types checked."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import Field

from ..errors import ArgumentError, ModelError
from ..utils.checks import LARGEST_NUMBER, valid

_Size = Annotated[int, Field(ge=1, lt=2**31)]
_Number = Annotated[float, Field(ge=0, le=LARGEST_NUMBER, allow_inf_nan=False)]


class Config:
    """A null counts as a missing key. Without a default, a missing key is an error."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Config":
        """A file that does not exist reads as empty."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} cannot be read as JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._typed(key, default, _Size))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._typed(key, default, _Number))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        return value if value >= 1e-30 else self.refuse(f"{key} must be above 0, not {value}")

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._typed(key, default, bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._typed(key, default, str))

    def items(self, key: str) -> list[Any]:
        return list(value if isinstance(value := self.get(key), tuple) else self._typed(key, [], list))

    def section(self, key: str) -> "Config":
        return Config(self._typed(key, {}, dict), f"{self.source}: {key}")

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config({**defaults, **self.values}, self.source)

    def overridden(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.source)

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.source}: {reason}")

    def _typed(self, key: str, default: Any, kind: Any) -> Any:
        if (value := self.get(key, default)) is None:
            self.refuse(f"{key} is missing")
        try:
            return valid(key, value, kind)
        except ArgumentError as error:
            raise ModelError(f"{self.source}: {error}") from None
