"""Runs PTX on the CPU, strictly: what the PTX manual leaves undefined is refused at load or is a fault at run time.

`parser` reads the text. `translator` and `instructions` turn a kernel into an LLVM function that runs one thread until
it must wait. `scheduler` picks the next thread and carries out what threads do together.

With SAMETOKEN_FIND_RACES=1, every data race gives poison, at about a tenth of the speed. See `races`.
"""

from .errors import Fault, PtxError
from .function import Function, Launch, load
from .memory import Memory
from .runner import run

__all__ = ["Fault", "Function", "Launch", "Memory", "PtxError", "load", "run"]
