"""When the tuner measures and what it keeps, and that a noisy clock does not mislead it."""

import math
import random
import threading

import numpy as np
import pytest

from sametoken import LLM, SamplingParams
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.cpu.tuning import plans, race, trials, tuner
from sametoken.backends.cpu.tuning.candidates import RANGES, schedules
from sametoken.backends.matrices.twelve_bits import TwelveBitMatrix
from sametoken.backends.matrices.weights import FloatMatrix
from sametoken.kernels import code_cache
from sametoken.utils import machine

HOUR, DAY = 3600, 24 * 3600
PARAMS = SamplingParams(max_tokens=6, top_logprobs=2)


class Machine:
    """Its speed jumps now and then, each time has a little noise, and a few are disturbed."""

    def __init__(self, seed):
        self.draw, self.speed = random.Random(seed), 1.0

    def trial(self, cost):
        def run():
            if self.draw.random() < 0.01:
                self.speed = self.draw.uniform(0.6, 1.4)
            disturbance = self.draw.uniform(1, 20) if self.draw.random() < 0.05 else 1
            return cost / self.speed * self.draw.uniform(0.98, 1.02) * disturbance

        return run


@pytest.fixture
def no_deadline(monkeypatch):
    monkeypatch.setattr(race, "_MAX_SECONDS", math.inf)


def test_a_race_on_a_noisy_machine_ends_near_the_best(no_deadline):
    costs, chosen = [1.3, 1.2, 1.08, 2.0, 1.0, 1.25, 1.03, 1.1, 1.5, 1.09, 1.15, 1.07], []
    for each in map(Machine, range(100)):
        chosen.append(costs[race.fastest([each.trial(cost) for cost in costs])])
    assert sum(cost <= 1.05 for cost in chosen) >= 95


def test_the_default_stays_unless_another_is_clearly_faster():
    assert race.fastest([lambda: 1.0, lambda: 0.995, lambda: 1.0]) == 0
    assert race.fastest([lambda: 1.0, lambda: 0.97, lambda: 1.0]) == 1
    assert race.fastest([lambda: 1.0]) == 0


@pytest.mark.parametrize(("cost", "is_within"), [(1.015, True), (1.045, False)])
def test_a_close_comparison_is_run_until_it_is_clear(no_deadline, cost, is_within):
    verdicts = [race.is_within(each.trial(cost), each.trial(1.0), 1.03) for each in map(Machine, range(100))]
    assert verdicts.count(is_within) >= 98


def test_a_slow_machine_runs_only_the_first_heat(monkeypatch):
    runs = []
    monkeypatch.setattr(race.time, "perf_counter", lambda: len(runs))
    assert race.fastest([lambda cost=cost: runs.append(cost) or cost for cost in (3, 1, 2)]) == 1
    assert len(runs) == 9


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    """Tiny models count as large, and plans have a folder of their own. The last candidate wins every race."""

    class Tuning:
        num_races, now, cpu_share, is_twelve_better = 0, 1e9, 1.0, True
        cache, thread_share = tmp_path / "cache", 1.0

        def new_process(self, seconds_later=0):
            plans._plans.clear()
            plans.settled.clear()
            self.num_races, self.now = 0, self.now + seconds_later

    def run_and_choose_the_last(candidates):
        assert all(each() > 0 for each in candidates)
        state.num_races += 1
        return len(candidates) - 1

    def in_own_folder(function):
        def call(name, *data):
            with monkeypatch.context() as patch:
                patch.setattr(code_cache, "folder", lambda **_: state.cache)
                return function(name, *data)

        return call

    state = Tuning()
    own_cache = {name: in_own_folder(getattr(code_cache, name)) for name in ("read", "write")}
    monkeypatch.setattr(plans, "code_cache", type("Cache", (), own_cache | {"folder": lambda: state.cache}))
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(plans, "settled", set())
    monkeypatch.setattr(tuner, "sample_bytes", lambda num_threads: 16 << 20)
    monkeypatch.setattr(tuner, "MIN_BYTES", 1)
    monkeypatch.setattr(tuner, "_SPLIT_ROWS", [(1, 1)])
    monkeypatch.setattr(trials, "sample_bytes", lambda num_threads: 16 << 20)
    monkeypatch.setattr(trials, "_MIN_OUTPUTS", 32)
    monkeypatch.setattr(race, "fastest", run_and_choose_the_last)
    monkeypatch.setattr(race, "is_within", lambda trial, other, _: trial() * other() > 0 and state.is_twelve_better)
    fake_time = {
        "time": lambda: state.now,
        "perf_counter": lambda: state.num_races,
        "process_time": lambda: state.num_races * state.cpu_share,
        "thread_time": lambda: state.num_races * state.thread_share,
    }
    for module in (plans, tuner):
        monkeypatch.setattr(module, "time", type("Time", (), fake_time))
    return state


def load(folder, **options):
    """What it writes, and the bits that its bfloat16 weights take."""
    with LLM(folder, threads=1, draft=None, **options) as llm:
        (completion,) = llm.generate([list(range(5, 45))], PARAMS)
        weights = llm._engine.models.target.weights.values()
        kinds = {type(matrix) for weight in weights for matrix in getattr(weight, "matrices", ())}
        bits = 12 if TwelveBitMatrix in kinds else 16
        return (completion.token_ids, completion.logprobs, completion.top_logprobs, llm.fingerprint), bits


RACES = len(RANGES) + 1


def test_a_type_is_measured_once_and_its_products_follow_the_plan(tuning, checkpoint, monkeypatch):
    first = load(checkpoint("llama"), quantize="int4")
    assert (tuning.num_races, "int4" in plans.stored()) == (RACES * len(plans.stored()), True)
    tuning.new_process(29 * DAY)
    tables, table_of = [], plans.table_of
    monkeypatch.setattr(
        "sametoken.backends.cpu.products.table_of", lambda *each: tables.append(each) or table_of(*each)
    )
    assert (load(checkpoint("llama"), quantize="int4"), tuning.num_races) == (first, 0)
    assert tables
    for multiplier, chosen in tables:
        assert chosen == tuple(schedules(multiplier, num_rows)[-1] for num_rows in RANGES)


@pytest.mark.parametrize(
    ("cpu_share", "seconds_later", "is_measured_again"),
    [(1, 2 * HOUR, False), (1, 31 * DAY, True), (0.6, HOUR / 2, False), (0.6, 2 * HOUR, True), (1, -DAY, True)],
)
def test_no_plan_stays_for_good(tuning, checkpoint, cpu_share, seconds_later, is_measured_again):
    tuning.cpu_share = cpu_share
    load(checkpoint("llama"))
    tuning.new_process(seconds_later)
    load(checkpoint("llama"))
    assert tuning.num_races == 2 * RACES * is_measured_again


def test_other_work_in_the_same_process_counts_as_noise(tuning, checkpoint):
    tuning.thread_share = 0.6
    load(checkpoint("llama"))
    tuning.new_process(2 * HOUR)
    load(checkpoint("llama"))
    assert tuning.num_races == 2 * RACES


def test_a_running_engine_never_stops_to_measure_again(tuning, checkpoint):
    with LLM(checkpoint("llama"), threads=1, draft=None) as llm:
        tuning.num_races, tuning.now = 0, tuning.now + 31 * DAY
        llm.load_weights({"model.norm.weight": np.ones(72, np.float32)})
    assert tuning.num_races == 0


def test_an_interrupted_measurement_is_made_at_the_next_start(tuning, checkpoint, monkeypatch):
    def interrupt(candidates):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(race, "fastest", interrupt)
        with pytest.raises(KeyboardInterrupt):
            load(checkpoint("llama"))
    tuning.new_process()
    assert (load(checkpoint("llama"))[1], tuning.num_races) == (12, 2 * RACES)


def test_what_another_process_measured_during_a_start_is_used(tuning, checkpoint):
    pool = ThreadPool(1)
    assert not tuner.prefers_twelve_bits(pool)
    before = dict(plans._plans)
    load(checkpoint("llama"))
    tuning.new_process()
    plans._plans.update(before)
    assert (tuner.bfloat16_packing(pool), tuning.num_races) == (TwelveBitMatrix, 0)


def test_a_start_waits_for_a_measurement_that_is_under_way(tuning, monkeypatch):
    packings, fastest = [], race.fastest
    second = threading.Thread(target=lambda: packings.append(tuner.bfloat16_packing(ThreadPool(1))))

    def start_the_second(candidates):
        if not second.ident:
            second.start()
        return fastest(candidates)

    monkeypatch.setattr(race, "fastest", start_the_second)
    monkeypatch.setattr(plans, "_MAX_WAIT_SECONDS", HOUR)
    packings.append(tuner.bfloat16_packing(ThreadPool(1)))
    second.join()
    assert (packings, tuning.num_races) == ([TwelveBitMatrix] * 2, 2 * RACES)


def test_nothing_is_measured_with_more_threads_than_can_run(tuning, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    tuner.bfloat16_packing(pool := ThreadPool(2))
    pool.close()
    assert tuning.num_races == 0


@pytest.mark.parametrize("type_name", ["bfloat16", "twelve_bits"])
def test_a_damaged_plan_is_measured_again(tuning, checkpoint, type_name):
    expected = load(checkpoint("llama"))
    for path in tuning.cache.glob(f"*{type_name}*"):
        path.write_bytes(path.read_bytes()[:-3])
    tuning.new_process()
    assert (load(checkpoint("llama")), tuning.num_races) == (expected, 2 * RACES)


def test_a_winner_that_gives_other_bits_is_not_used(tuning, checkpoint, monkeypatch):
    def with_a_wrong_one(multiplier, num_rows):
        """No kernel has so tall a tile, so with many rows it computes nothing."""
        return [(default := schedules(multiplier, num_rows)[0]), default._replace(tile_rows=99)]

    monkeypatch.setattr(tuner, "schedules", with_a_wrong_one)
    tuning.is_twelve_better = False
    load(checkpoint("llama"))
    assert [each.tile_rows == 99 for each in plans.stored()["bfloat16"].schedules[:: len(RANGES) - 1]] == [True, False]


def test_twelve_bits_are_used_only_where_they_measure_better(tuning, checkpoint):
    outputs, bits = load(checkpoint("llama"))
    tuning.new_process(31 * DAY)
    tuning.is_twelve_better = False
    assert (bits, load(checkpoint("llama"))) == (12, (outputs, 16))


def test_the_disk_cache_follows_a_new_verdict(tuning, checkpoint, tmp_path):
    results = []
    for seconds_later, tuning.is_twelve_better in ((0, False), (31 * DAY, True), (0, True), (0, True)):
        tuning.new_process(seconds_later)
        results.append(load(checkpoint("llama"), disk_cache=tmp_path / "disk"))
    outputs = results[0][0]
    assert (results[0], results[2], results[3]) == ((outputs, 16), *[(outputs, 12)] * 2)


@pytest.mark.parametrize("has_old_plans", [False, True])
def test_nothing_is_measured_that_could_not_be_kept(tuning, checkpoint, monkeypatch, caplog, has_old_plans):
    tuning.cache.mkdir()
    if has_old_plans:
        load(checkpoint("llama"))
    tuning.new_process(31 * DAY)
    monkeypatch.setattr(plans.os, "access", lambda path, mode: path != tuning.cache)
    bits = load(checkpoint("llama"))[1]
    assert (tuning.num_races, bits) == (0, 12 if has_old_plans else 16)
    assert "cannot store" not in caplog.text


def test_nothing_is_measured_for_a_small_model_or_in_little_memory(tuning, checkpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "MIN_BYTES", 16 << 20)
        load(checkpoint("llama"))
    monkeypatch.setattr(tuner, "sample_bytes", lambda num_threads: 1 << 50)
    load(checkpoint("llama"))
    assert tuning.num_races == 0


def test_bench_tune_measures_again_and_says_what_it_found(tuning, checkpoint, run, monkeypatch):
    monkeypatch.setattr("sametoken.backends.cpu.limits._NUM_FLOATS", 1 << 20)
    monkeypatch.setattr("sametoken.backends.cpu.limits._NUM_ROUNDS", 100)
    command = ("bench", checkpoint("llama"), "--max-tokens", 2, "--repeats", 1, "--batch-size", 1, "--threads", 1)
    load(checkpoint("llama"))
    tuning.new_process()
    assert ("Tuned" in run(*command).err, tuning.num_races) == (False, 0)
    tuning.is_twelve_better, tuning.cpu_share = False, 0.5
    assert "Tuned for bfloat16. bfloat16 is kept in 16 bits. Other work was running" in run(*command, "--tune").err
    assert tuning.num_races == 2 * RACES


def test_a_trial_never_reads_the_same_weights_twice_in_a_row(tuning):
    sample = trials.Trials(FloatMatrix(np.ones((1, 32 * 32), np.float32), 32), ThreadPool(1))
    offsets = [sample._take(5) for _ in range(100)]
    assert len(set(offsets[:6])) == 6
    assert max(offsets) + 5 * sample._panel_bytes <= sample._matrix.data.nbytes
