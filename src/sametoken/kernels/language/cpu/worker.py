"""A process that runs LLVM, which one process can do on only one thread at a time.

It is a new interpreter on `machine_code.py`. Unlike with `multiprocessing`, nothing of the user's program is imported.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import llvmlite

from ....utils import machine
from . import machine_code

_MIN_FREE_BYTES = 500 << 20  # a few times what a worker takes
_MAX_SECONDS = 30.0  # for one kernel, which takes about one. After that the worker counts as hung


class Worker:
    """Making or using one raises OSError if it fails in any way."""

    def __init__(self) -> None:
        # In a frozen or embedded Python, the executable is the application, which must not be started again.
        if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
            raise OSError("there is no interpreter to start")
        if machine.available_bytes() < _MIN_FREE_BYTES:
            raise OSError("memory is short")
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-S", machine_code.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1]), "PYTHONINSPECT": ""},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def object_code(self, source: machine_code.Source) -> bytes:
        watchdog = threading.Timer(_MAX_SECONDS, self.kill)
        try:
            watchdog.start()
            pickle.dump(tuple(source), self._process.stdin)
            self._process.stdin.flush()
            code: bytes = pickle.load(self._process.stdout)
        except Exception as error:  # pickle has many for an answer that is cut short or is none
            raise OSError("the worker gave no answer") from error
        finally:
            watchdog.cancel()
        return code

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()
        self._process.wait()

    def disown(self) -> None:
        """For a forked child, whose copies of the pipes would keep the worker alive after the parent."""
        self._process.stdin.raw.close()
        self._process.stdout.raw.close()
        self._process.returncode = 0
