"""The controller's decisions on a simulated machine: no model runs, and time is whatever the cost functions say."""

import math
import random

import pytest

from sametoken.engine.cost_model import CostModel, Workload
from sametoken.engine.sequence import TokenSequence
from sametoken.loader.config import Config
from sametoken.models.families import build_model
from sametoken.spec_decode.controller import Controller
from sametoken.spec_decode.speculator import Speculator

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
MODEL = build_model(Config({"model_type": "llama", "vocab_size": 49152, **SHAPE}, "simulated"))
RIGHT, WRONG = 1, 2


class Machine:
    """A pass takes one second up to the knee, and each further row is paid in full."""

    def __init__(self, knee, num_sequences, *drafters, draft_tokens=None, prompt_tokens=10):
        self.knee, self.now, self.random = knee, 0.0, random.Random(0)
        self.costs = CostModel(MODEL, 2)
        self.sequences = [TokenSequence([RIGHT] * prompt_tokens, None, None) for _ in range(num_sequences)]
        for drafter in drafters:
            drafter.machine = self
        fixed = Speculator(drafters, 9, draft_tokens or 0)
        self.speculator = Controller(drafters, 9, self.costs) if draft_tokens is None else fixed
        self.run(Workload(min(512, prompt_tokens * num_sequences), num_sequences, 0, 0))

    def pass_seconds(self, num_rows):
        return max(1, num_rows / self.knee)

    def run(self, workload):
        seconds = self.pass_seconds(workload.rows) * self.random.uniform(0.9, 1.1)
        self.costs.record(workload, seconds)
        self.now += seconds

    def measure(self, num_steps, room=1000):
        """Tokens a second, and each sequence's mean number of guesses a step."""
        count, start, before, guesses = len(self.sequences), self.now, sum(map(len, self.sequences)), []
        for _ in range(num_steps):
            context = sum(map(len, self.sequences))
            workload = Workload(count, count, context, context)
            proposals = self.speculator.propose(
                dict.fromkeys(self.sequences, room), 512 - count, workload, has_queue=True
            )
            drafts = [proposals.get(sequence, []) for sequence in self.sequences]
            guesses.append(list(map(len, drafts)))
            rows = count + sum(guesses[-1])
            assert rows <= 512
            self.run(Workload(rows, rows, context, context * rows / count))
            for sequence, draft in zip(self.sequences, drafts, strict=True):
                sequence.token_ids += [RIGHT] * (1 + [*draft, WRONG].index(WRONG))
        rate = (sum(map(len, self.sequences)) - before) / (self.now - start)
        return rate, [sum(column) / num_steps for column in zip(*guesses, strict=True)]


class Guesser:
    """A draft model that is `size` of the target and right with a chance that may depend on the sequence."""

    is_free = False

    def __init__(self, accuracy, size=0.06):
        self.accuracy, self.size, self.num_guesses, self.seen = accuracy, size, 0, {}

    def extend(self, drafts):
        self.machine.now += self.extend_seconds(len(drafts), 0)
        self.machine.now += sum(self.catch_up_seconds(d.sequence) for d in drafts)
        for draft in drafts:
            accuracy = (
                self.accuracy(self.machine.sequences.index(draft.sequence))
                if callable(self.accuracy)
                else self.accuracy
            )
            draft.tokens.append(RIGHT if self.machine.random.random() < accuracy else WRONG)
            draft.confidences.append(0.7)
            self.seen[draft.sequence] = len(draft.sequence) + len(draft.tokens)
            self.num_guesses += 1

    def extend_seconds(self, num_drafts, context):
        return self.size * self.machine.pass_seconds(num_drafts)

    def catch_up_seconds(self, sequence):
        return self.size * max(0, len(sequence) - 1 - self.seen.get(sequence, 0)) / self.machine.knee


@pytest.mark.parametrize("accuracy", [0.0, 0.5, 0.8])
@pytest.mark.parametrize(
    ("knee", "num_sequences"), [(5, 1), (5, 2), (5, 4), (5, 8), (5, 32), (200, 1), (200, 32), (200, 128)]
)
def test_it_comes_close_to_the_best_fixed_length(knee, num_sequences, accuracy):
    def rate(draft_tokens):
        machine = Machine(knee, num_sequences, Guesser(accuracy), draft_tokens=draft_tokens)
        return machine.measure(max(60, 800 // num_sequences))[0]

    assert rate(None) > 0.92 * max(map(rate, (0, 1, 2, 3, 4, 6)))


@pytest.mark.parametrize(("knee", "num_sequences", "low", "high"), [(5, 1, 3, 5), (5, 16, 0, 0.15), (200, 16, 4, 11)])
def test_it_drafts_up_to_the_knee(knee, num_sequences, low, high):
    machine = Machine(knee, num_sequences, Guesser(0.8))
    machine.measure(30)
    assert low <= sum(machine.measure(100)[1]) / num_sequences <= high


def test_rows_go_to_the_sequence_that_accepts_them():
    machine = Machine(5, 2, Guesser(lambda index: 0.9 * index))
    machine.measure(30)
    hopeless, easy = machine.measure(100)[1]
    assert hopeless < 0.4
    assert easy > 2.5


def test_it_prefers_the_drafter_that_pays():
    good, costly, wrong = Guesser(0.8), Guesser(0.85, size=0.7), Guesser(0.1)
    Machine(5, 1, wrong, costly, good).measure(300)
    assert good.num_guesses > 10 * (costly.num_guesses + wrong.num_guesses)


def test_a_drafter_that_was_given_up_comes_back():
    drafter = Guesser(0.0, size=0.15)
    machine = Machine(5, 1, drafter)
    machine.measure(200)
    before = drafter.num_guesses
    machine.measure(400)
    assert 0 < drafter.num_guesses - before < 25
    drafter.accuracy = 0.9
    machine.measure(600)
    assert machine.measure(100)[0] > 2


@pytest.mark.parametrize("name", ["seconds", "extra_seconds"])
def test_drafting_comes_back_after_estimates_that_were_not_numbers(monkeypatch, name):
    machine, real = Machine(5, 1, Guesser(0.8)), getattr(CostModel, name)
    machine.measure(30)
    with monkeypatch.context() as patch:
        patch.setattr(CostModel, name, lambda *arguments: real(*arguments) * math.nan)
        machine.measure(5)
    assert machine.measure(100)[0] > 2


def test_it_notices_when_rows_become_cheaper():
    machine = Machine(5, 8, Guesser(0.8))
    machine.measure(100)
    machine.knee = 200
    machine.measure(400)
    assert machine.measure(50)[0] > 2 * 8


def test_a_long_prompt_is_not_read_for_a_short_answer():
    for room, is_read in ((3, False), (1000, True)):
        drafter = Guesser(0.8)
        Machine(5, 1, drafter, prompt_tokens=1000).measure(10, room)
        assert bool(drafter.num_guesses) == is_read


class Copier(Guesser):
    """Lookup: it costs nothing, and has one guess."""

    is_free = True

    def extend(self, drafts):
        super().extend(drafts)
        for draft in drafts:
            draft.limit = 1

    def extend_seconds(self, num_drafts, context):
        return 0.0

    def catch_up_seconds(self, sequence):
        return 0.0


def test_a_spare_row_goes_to_a_free_guess_when_the_model_is_too_dear():
    machine = Machine(5, 4, Guesser(0.7, size=0.5), Copier(0.5))
    machine.measure(30)
    assert sum(machine.measure(100)[1]) > 0.8


def test_prompts_are_not_read_on_a_guess_that_rows_are_cheap():
    drafter = Guesser(0.7, size=0.1)
    Machine(3, 4, drafter, prompt_tokens=60).measure(60, room=100)
    assert drafter.seen == {}


def test_probes_of_long_prompts_stay_within_their_share_of_the_time():
    machine = Machine(5, 1, Guesser(0.0, size=0.5), prompt_tokens=4000)
    start = machine.now
    for _ in range(100):
        machine.sequences = [TokenSequence([RIGHT] * 4000, None, None)]
        machine.measure(20, room=20)
    assert machine.now - start < 2000 + 1.2 * 400  # the plain steps, and one reading of a prompt


def test_with_nobody_waiting_rows_go_to_the_sequence_that_would_end_last():
    machine = Machine(5, 2, Guesser(0.8))
    machine.measure(50)
    early, late = machine.sequences
    proposals = machine.speculator.propose({early: 20, late: 100}, 99, Workload(2, 2, 0, 0), has_queue=False)
    assert len(proposals.get(early, [])) < len(proposals[late])


def test_timings_of_prompts_do_not_outweigh_those_of_decoding():
    costs, decoding = CostModel(MODEL, 2), Workload(32, 32, 2500, 2500)
    for rows, pairs, seconds in [
        (512, 2e4, 2.21),
        (512, 3e4, 2.02),
        (512, 2e5, 1.97),
        (512, 4e4, 2.01),
        (400, 2e4, 2.1),
    ]:
        costs.record(Workload(rows, 8, 600, pairs), seconds)
    costs.record(decoding, 0.16)
    assert costs.seconds(decoding) == pytest.approx(0.16, rel=0.15)


class CacheBoundMachine(Machine):
    """Each sequence's keys take as long to read as four rows take to multiply, however many rows it has."""

    def run(self, workload):
        reading = 4 / self.knee * workload.context / 2000
        seconds = (self.pass_seconds(workload.rows) + reading) * self.random.uniform(0.9, 1.1)
        self.costs.record(workload, seconds)
        self.now += seconds


def test_drafts_pay_past_the_knee_when_reading_the_cache_dominates():
    def rate(draft_tokens):
        drafter = Guesser(0.7, size=0)
        return CacheBoundMachine(5, 8, drafter, draft_tokens=draft_tokens, prompt_tokens=2000).measure(60)[0]

    assert rate(None) > 0.95 * max(map(rate, (1, 2, 3, 4))) > 1.4 * rate(0)


def test_a_model_that_has_not_run_is_priced_by_its_cache_as_well_as_its_weights():
    slim = build_model(Config({"model_type": "llama", "vocab_size": 49152, **SHAPE, "intermediate_size": 64}, "slim"))
    timed, short, long = CostModel(MODEL, 2), Workload(1, 1, 1, 1), Workload(1, 1, 1e5, 1e5)
    timed.record(short, 1.0)
    shares = [CostModel(slim, 2).seconds_by_analogy(each, timed) / timed.seconds(each) for each in (short, long)]
    assert shares[0] < 0.4
    assert shares[1] > 0.9
