"""A checkpoint's JSON files, read with their types checked."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ..errors import ModelError
from ..utils.checks import describe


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
        value: int = self._typed(key, default, (int,), "a whole number")
        return value if 0 < value < 2**31 else self.refuse(f"{key} must be from 1 to 2**31, not {value}")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._typed(key, default, (int, float), "a number")
        return (
            float(value) if 0 <= value <= 1e30 else self.refuse(f"{key} must be from 0 to 1e30, not {describe(value)}")
        )

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default)
        return value if value >= 1e-30 else self.refuse(f"{key} must be above 0, not {value}")

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._typed(key, default, (bool,), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._typed(key, default, (str,), "a string"))

    def items(self, key: str) -> list[Any]:
        return list(self._typed(key, [], (list, tuple), "a list"))

    def section(self, key: str) -> "Config":
        return Config(self._typed(key, {}, (dict,), "an object"), f"{self.source}: {key}")

    def with_defaults(self, **defaults: Any) -> "Config":
        return Config({**defaults, **self.values}, self.source)

    def overridden(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.source)

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.source}: {reason}")

    def _typed(self, key: str, default: Any, kinds: tuple[type, ...], kind_name: str) -> Any:
        value = self.get(key, default)
        if value is None:
            self.refuse(f"{key} is missing")
        if type(value) not in kinds:
            self.refuse(f"{key} must be {kind_name}, not {describe(value)}")
        return value
