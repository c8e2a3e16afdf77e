"""`digest.py`, with AMX or i8mm for every product of quantised weights, whatever the tuner would choose."""

import runpy
from pathlib import Path

from sametoken.backends.cpu import products
from sametoken.backends.cpu.tuning.candidates import RANGES, SPLITS, schedules
from sametoken.backends.cpu.tuning.plans import Plan, plan_for


def mma_plan(multiplier):
    schedule = schedules(multiplier, RANGES[-1])[-1]
    assert multiplier.methods[schedule.method].kernel.name().startswith(("amx_", "i8mm_"))
    return Plan((schedule,) * len(RANGES), SPLITS[0])


def _forced_plan(multiplier, num_threads):
    return mma_plan(multiplier) if multiplier.is_integer else plan_for(multiplier, num_threads)


if __name__ == "__main__":
    products.plan_for = _forced_plan
    runpy.run_path(str(Path(__file__).with_name("digest.py")), run_name="__main__")
