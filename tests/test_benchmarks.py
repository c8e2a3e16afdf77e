"""The benchmark harness, on made-up figures. No engine runs."""

import functools
import math
import shutil
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks import cases, report
from benchmarks.cases import TABLES, Case
from benchmarks.engines import Engine, Machine, Setup
from benchmarks.turns import take_turns
from benchmarks.workloads import BANDWIDTH_SHARE, FIRST_TOKEN, GOOD_RUNS, Divergence, Steps, Tuning, Workload


def rows(figure, **values):
    """A name's first letter is its engine, so `b1` and `b2` are two settings of one."""
    case = Case("case", "Case", Workload(), [Setup(name[0], Engine, "model") for name in values], {figure: 2.5})
    result = [{"turns": [{figure: value} for value in each], "checks": {}} for each in values.values()]
    return list(report.rows_of(case, result))


def test_the_order_of_turns_reverses_every_round():
    calls = []

    def side(name):
        calls.append(name)
        return len(calls)

    assert take_turns([functools.partial(side, name) for name in "ab"], 3) == [[1, 4, 5], [2, 3, 6]]


def test_a_ratio_is_against_the_best_setting_of_the_best_peer():
    (row,) = rows("Tokens/s", a=[20, 40, 900], b1=[1, 1, 1], b2=[10, 20, 30], c=[5, 5, 99])
    assert (row.cell("b"), row.ratio, row.misses_bar) == ("20.0", 2, True)


def test_a_shorter_time_is_better():
    (row,) = rows(FIRST_TOKEN, a=[1, 1, 1], b=[4, 4, 4], c=[8, 8, 8])
    assert (row.ratio, row.misses_bar) == (4, False)


def missed(case, *turns):
    """The figures that the summary calls missed, given one turn for each setup."""
    results = {case.name: [{"turns": [turn], "checks": {}} for turn in turns]}
    return [line.split(", ")[1] for line in report.summarize([case], results) if line.startswith("MISSED")]


@pytest.mark.parametrize(
    ("rate", "share", "expected"), [(12, 0.5, []), (9, 0.91, []), (9, 0.89, ["Decoding 1", BANDWIDTH_SHARE])]
)
def test_decoding_one_sequence_needs_either_the_ratio_or_the_bandwidth(rate, share, expected):
    ours, peer = {"Prefill": 10, "Decoding 1": rate, BANDWIDTH_SHARE: share}, {"Prefill": 10, "Decoding 1": 10}
    assert missed(cases.phases("Q8_0"), ours, peer, peer) == ["Prefill", *expected]


def test_16_bit_prefill_has_a_bar_only_against_peers_without_bfloat16_instructions(monkeypatch):
    monkeypatch.setattr(cases, "CPU_FLAGS", {"avx512f", "avx512_bf16"})
    assert ["Prefill" in cases.phases("BF16", is_avx2).bars for is_avx2 in (False, True)] == [False, True]
    monkeypatch.setattr(cases, "CPU_FLAGS", {"avx512f"})
    assert "Prefill" in cases.phases("BF16").bars


def test_a_step_is_judged_by_the_larger_of_one_row_and_its_rows_of_prefill():
    seconds = [[10], [13], [14], [30], [99], [99], [99]]  # of 1, 2, 4 and 8 rows, then of 2, 4 and 8 sequences
    figures = Steps(1, 1).measure(SimpleNamespace(inspect=lambda *_: (24, seconds)), [[0]] * 8).figures
    assert [figures[f"Cost of {count} rows"] for count in (2, 4, 8)] == pytest.approx([13 / 10, 14 / 12, 30 / 24])
    assert missed(cases.steps("Q8_0"), figures) == ["Cost of 2 rows", "Cost of 8 rows"]


@pytest.mark.parametrize(("last", "expected"), [(1.04, 1), (1.06, 0)])
def test_a_run_of_the_tuner_counts_only_if_it_is_close_in_every_range(last, expected):
    ratios = {1: [1.06, 1, 1], 8: [1, 1.06, last]}
    case, figures = cases.tuning("Q8_0"), Tuning(3, 1).measure(SimpleNamespace(inspect=lambda *_: ratios), None).figures
    line, *_ = report.describe(case, [{"turns": [figures], "checks": {}}])
    assert line.startswith(f"{GOOD_RUNS}: {expected}")
    assert line.endswith("MISSED]")


def test_unlisted_tokens_count_as_one_outcome_of_a_divergence():
    exact, rounded = ({0: math.log(0.5), 1: math.log(0.1)}, {0: math.log(0.25), 2: math.log(0.1)})
    checks = Divergence(1, 2, 2).compare([[rounded, rounded]], [exact, exact])
    assert checks["divergence"] == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(0.5 / 0.75))


def test_results_resume_until_the_case_or_the_source_code_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "SOURCE", tmp_path)
    reopen = functools.partial(command.ResultsFile, tmp_path / "results.json", Machine(1, tmp_path, {}))
    reopen().put("case", "key", [{"turns": []}])
    results = reopen()
    assert (results.get("case", "key"), results.get("case", "another key")) == ([{"turns": []}], None)
    (tmp_path / "module.py").write_text("changed = True")
    with pytest.raises(SystemExit, match="source code"):
        reopen()
    with pytest.raises(SystemExit, match="source code"):
        results.put("another case", "key", [])


def test_every_timed_case_has_at_least_three_turns():
    timed = [case for table in TABLES for case in table.cases if not isinstance(case.workload, Divergence)]
    assert min(case.repeats * case.starts for case in timed) >= 3


def test_the_headline_has_the_whole_range_and_the_page_keeps_its_own_text(tmp_path):
    shutil.copytree(command.ROOT / "docs", tmp_path / "docs")
    (tmp_path / "README.md").write_text("Before\n<!-- benchmarks: begin -->\nOld\n<!-- benchmarks: end -->\nAfter\n")
    results = {
        case.name: [{"turns": [{"Prefill": rate}], "checks": {}} for rate in (ours, 10, 5)]
        for case, ours in zip(TABLES[0].cases, (5, 30), strict=False)
    }
    report.write_tables(tmp_path, "Conditions.", results)
    readme, page = ((tmp_path / name).read_text() for name in ("README.md", "docs/performance.md"))
    assert "is 0.50 to 3.00 times" in readme
    assert (readme.split()[0], readme.split()[-1], "Old" in readme) == ("Before", "After", False)
    assert "| 1.7B Q8_0 | 30.0 | 10.0 | 5.00 | 3.00 |" in page
    assert ("## Method" in page, "## Limits" in page, "## Experts" in page) == (True, True, False)
