"""Runs products in the ways that the tuner may choose, whatever this machine would."""

import collections
import itertools

from sametoken.backends.cpu import products
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.tuning.candidates import RANGES, SPLITS, schedules
from sametoken.backends.cpu.tuning.plans import Plan
from sametoken.backends.matrices.twelve_bits import TwelveBitMatrix


def every_plan(multiplier):
    """Between them, they have each candidate of each range, and each split."""
    lists = [schedules(multiplier, num_rows) for num_rows in RANGES]
    for number in range(max(len(SPLITS), *map(len, lists))):
        yield Plan(tuple(each[number % len(each)] for each in lists), SPLITS[number % len(SPLITS)])


def use_twelve_bits(setattr=setattr):
    setattr(CpuBackend, "_float_packing", lambda backend, parts: TwelveBitMatrix)


def use_every_plan_in_turn():
    """Each product that is made gets its type's next plan."""
    turns, make = collections.defaultdict(itertools.count), products.Product.__init__

    def with_next_plan(product, matrix, outputs, max_rows):
        plans = list(every_plan(matrix.multiplier()))
        make(product, matrix, outputs, max_rows, plans[next(turns[matrix.multiplier().type_name]) % len(plans)])

    products.Product.__init__ = with_next_plan
