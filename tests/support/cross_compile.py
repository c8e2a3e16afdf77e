"""Compiles every CPU kernel as another system would. It runs as a process, which can then run no kernel."""

import argparse
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm


def pretend_to_be(triple, cpu, features):
    """Numba and sametoken both ask llvmlite where they are, so one answer turns both."""
    assert "numba" not in sys.modules, "Numba has chosen its target already"
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple


def emit_for(module, triple, cpu):
    """The same optimised module as an object for another system, which spares a second run of Numba."""
    from sametoken.kernels.language.compiler import _machine

    machine, module = _machine(triple, cpu), module.clone()
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_object(module)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It gets TRIPLE/KERNEL.o")
    for name in ("triple", "cpu", "features"):
        parser.add_argument(name)
    choices = parser.add_mutually_exclusive_group()
    choices.add_argument("--also", nargs=2, metavar=("TRIPLE", "CPU"), help="A second system with those instructions")
    choices.add_argument("--cached", action="store_true", help="Use the code cache, and fill it")
    options = parser.parse_args()
    pretend_to_be(options.triple, options.cpu, options.features)

    from tests.support.all_kernels import cpu_kernels

    systems = dict(filter(None, [(options.triple, options.cpu), options.also]))
    for name, (kernel, dtype) in cpu_kernels().items():
        module = None if options.cached else kernel.module(dtype)
        for triple, cpu in systems.items():
            (options.folder / triple).mkdir(parents=True, exist_ok=True)
            code = kernel.object_code(dtype) if options.cached else emit_for(module, triple, cpu)
            (options.folder / triple / f"{name}.o").write_bytes(code)


if __name__ == "__main__":
    main()
