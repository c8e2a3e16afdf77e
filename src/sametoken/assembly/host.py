"""What `LLM` and `Transcriber` have in common: a loaded model, and an engine on a thread of its own."""

import hashlib
import weakref
from typing import Any, Self

from ..backends.interface import NUMERICS_VERSION
from ..engine.engine import Engine
from ..engine.thread import CLOSED, EngineThread
from ..errors import SametokenError
from .intake import Intake
from .language import Language
from .setup import Setup


class Host:
    _open_setup: Setup | None
    _language: Language
    _fingerprint: str | None
    _engine: EngineThread

    @property
    def fingerprint(self) -> str:
        """A digest of all that outputs depend on besides the request: equal fingerprints promise equal outputs.

        The first use reads every weight.
        """
        setup = self._setup

        def compute(engine: Engine) -> str:  # on the engine's thread, where the weights cannot change meanwhile
            if self._fingerprint is None:
                backend = engine.runner.backend
                settings = (NUMERICS_VERSION, backend.name, setup.options.quantize, setup.options.kv_dtype)
                parts = (repr((settings, setup.context_length)).encode(), self._digest(), setup.target.digest(backend))
                self._fingerprint = hashlib.sha256(b"".join(parts)).hexdigest()[:32]
            return self._fingerprint

        return self._fingerprint or self._engine.call(compute)

    def close(self) -> None:
        """Stop the threads and free the memory. Requests still under way end with an error."""
        self._engine.close()
        self._open_setup = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, setup: Setup, language: Language) -> None:
        self._language = language
        engine = setup.build_engine()
        self._open_setup = setup
        self._intake = Intake(setup, engine.runner.capacity)
        self._fingerprint = None
        self._engine = EngineThread(engine)
        weakref.finalize(self, self._engine.stop)

    def _variant(self, **changes: Any) -> Self:
        """Another on the same weights, with empty caches and other options or drafts."""
        variant = object.__new__(type(self))
        variant._start(self._setup.varied(**changes), self._language)
        return variant

    def _digest(self) -> bytes:
        return self._language.digest()

    @property
    def _setup(self) -> Setup:
        if self._open_setup is None:
            raise SametokenError(CLOSED)
        return self._open_setup
