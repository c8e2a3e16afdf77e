"""Turns results into what is printed, the page's tables, the README's headline and the plot.

A case's result has an entry for each of its setups: `turns`, the figures of each turn, and `checks`, those from
comparing its outputs with a reference run.
"""

import math
import re
import statistics
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cases import GOAL, OURS, TABLES, Case, Table
from .turns import verdict
from .workloads import LOWER_IS_BETTER, PEAK_MEMORY, Divergence

Result = list[dict[str, Any]]
Results = Mapping[str, Result]  # by the name of the case

PAGE_WIDTH = 150
MARKED = re.compile(r"(<!-- benchmarks: begin -->\n).*(<!-- benchmarks: end -->)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    """One figure of a case. `values` and `checks` have each engine's best setup by name, ours first."""

    case: Case
    figure: str
    values: Mapping[str, Sequence[float]]
    checks: Mapping[str, Mapping[str, float]]

    @property
    def peers(self) -> list[str]:
        return list(self.values)[1:]

    @property
    def ratios(self) -> list[float]:
        """For each round, how many times better ours was than the best peer, or than 1, in order of size."""
        ours, *peers = ([_merit(self.figure, value) for value in each] for each in self.values.values())
        best = max(peers, key=statistics.median, default=[1] * len(ours))
        return sorted(own / theirs for own, theirs in zip(ours, best, strict=True))

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def misses_bar(self) -> bool:
        return self.ratio < self.case.bars.get(self.figure, 0)

    def cell(self, name: str) -> str:
        if name not in self.values:
            return ""
        checks, median = self.checks[name], _number(statistics.median(self.values[name]))
        return f"{median} ({checks['same']} of {checks['outputs']})" if checks else median


def rows_of(case: Case, result: Result) -> Iterator[Row]:
    for figure in result[0]["turns"][0]:
        values, checks, merits = {}, {}, dict[str, float]()
        for setup, entry in zip(case.setups, result, strict=True):
            own = [turn[figure] for turn in entry["turns"] if figure in turn]
            if own and (merit := _merit(figure, statistics.median(own))) > merits.get(setup.name, -1):
                values[setup.name], checks[setup.name], merits[setup.name] = own, entry["checks"], merit
        yield Row(case, figure, values, checks)


def describe(case: Case, result: Result) -> Iterator[str]:
    """The lines that are printed for a case."""
    if isinstance(case.workload, Divergence):
        yield "divergence {}, the same top token for {}".format(*_divergence_cells(result))
    rows = list(rows_of(case, result))
    for row in rows:
        if row.peers:
            figures = ", ".join(f"{name} {row.cell(name)}" for name in row.values)
            interval = " to ".join(f"{each:.3f}" for each in median_interval(row.ratios))
            line = f"{row.figure}: {figures}. {row.ratio:.3f}x ({interval})"
        else:
            line = f"{row.figure}: {row.cell(OURS)} (turns: {', '.join(map(_number, row.values[OURS]))})"
        yield f"{line} {verdict(_against_bar(row), not row.misses_bar)}" if row.figure in case.bars else line
    if case.either and case.bars:
        yield f"{' or '.join(case.either)}: {verdict('either', _meets_either(rows))}"


def summarize(cases: Sequence[Case], results: Results) -> Iterator[str]:
    """The lines that end a run: the bars that were missed, and how many speeds reach the goal."""
    for case in cases:
        for row in (rows := _rows([case], results)):
            if row.misses_bar and not (row.figure in case.either and _meets_either(rows)):
                yield f"MISSED: {case.name}, {row.figure}, bar {_against_bar(row)}"
    if speeds := [row for _, row in _speeds(results)]:
        yield f"{sum(row.ratio >= GOAL for row in speeds)} of {len(speeds)} speeds are {GOAL:g}x the fastest peer's"


def median_interval(ordered: Sequence[float]) -> tuple[float, float]:
    """A 95% confidence interval for the median, from the order statistics. For a few values it is their range."""
    skipped = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[skipped], ordered[-1 - skipped]


def write_tables(root: Path, conditions: str, results: Results) -> None:
    """Rewrites the marked parts of the page and the README, with the cases that have results."""
    blocks = [_wrapped(conditions)]
    for table in TABLES:
        if cases := [case for case in table.cases if case.name in results]:
            blocks += [f"## {table.title}", _wrapped(table.method), _table(cases, table.columns, results)]
    _replace_marked(root / "docs/performance.md", blocks)
    _replace_marked(root / "README.md", _headline(results))


def write_plot(path: Path, results: Results) -> None:
    """Draws a bar for each speed that the headline covers."""
    import matplotlib.pyplot as plt

    speeds = [row for _, row in _speeds(results)]
    details = ["" if row.figure.endswith("/s") else f": {row.figure.partition(',')[0].lower()}" for row in speeds]
    labels = [row.case.label.replace("`", "") + detail for row, detail in zip(speeds, details, strict=True)]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7.5, 0.7 + 0.21 * len(speeds)), layout="constrained")
    colours = ["#1b6ca8" if row.ratio >= 1 else "#b0b7bd" for row in speeds]
    bars = axes.barh(range(len(speeds)), [row.ratio for row in speeds], color=colours, tick_label=labels)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"{OURS}'s speed as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def _merit(figure: str, value: float) -> float:
    return 1 / value if figure in LOWER_IS_BETTER else value


def _meets_either(rows: Sequence[Row]) -> bool:
    return any(row.figure in row.case.either and not row.misses_bar for row in rows)


def _against_bar(row: Row) -> str:
    """The bar and the result as they are usually said, such as "at most 8x, is 5.2x" for a time."""
    bar, ratio = (_merit(row.figure, each) for each in (row.case.bars[row.figure], row.ratio))
    unit = "x" if row.peers else ""
    return f"at {'most' if row.figure in LOWER_IS_BETTER else 'least'} {bar:.3g}{unit}, is {ratio:.3g}{unit}"


def _rows(cases: Iterable[Case], results: Results) -> list[Row]:
    return [row for case in cases if case.name in results for row in rows_of(case, results[case.name])]


def _speeds(results: Results) -> list[tuple[Table, Row]]:
    """The rows that compare our speed with another engine's."""
    tables = (table for table in TABLES if table.headline)
    pairs = ((table, row) for table in tables for row in _rows(table.cases, results))
    return [(table, row) for table, row in pairs if row.peers and row.figure != PEAK_MEMORY]


def _table(cases: Sequence[Case], columns: Sequence[str], results: Results) -> str:
    """Each case has one line, on which slashes separate the figures that are compared with peers."""
    if isinstance(cases[0].workload, Divergence):
        lines = [[case.label, *_divergence_cells(results[case.name])] for case in cases]
        return _markdown(["Setting or file", "KL divergence", "Same top token"], lines)
    compared = [[row for row in _rows([case], results) if row.peers] for case in cases]
    names = list(dict.fromkeys(name for rows in compared for row in rows for name in row.values))
    figures = [" / ".join(row.figure for row in rows) for rows in compared]
    is_shared, lines = len(set(figures)) == 1, []
    for case, rows, figure in zip(cases, compared, figures, strict=True):
        cells = [" / ".join(row.cell(name) for row in rows if name in row.values) for name in names]
        ratios = [" / ".join(f"{row.ratio:.2f}" for row in rows)] if names else []
        own = {row.figure: row.cell(OURS) for row in _rows([case], results) if not row.peers}
        label = case.label if is_shared else f"{case.label}, {figure.lower()}"
        lines.append([label, *cells, *ratios, *(own.get(each, "") for each in columns)])
    first = figures[0] if is_shared and names else "Case"
    return _markdown([first, *names, *(["Ratio"] if names else []), *columns], lines)


def _divergence_cells(result: Result) -> tuple[str, str]:
    checks = result[0]["checks"]
    return f"{checks['divergence']:.2g} ± {checks['error']:.1g}", f"{checks['same top token']:.1%}"


def _headline(results: Results) -> list[str]:
    groups: dict[str, list[Row]] = {}
    for table, row in _speeds(results):
        groups.setdefault(str(table.headline).format(label=row.case.label, figure=row.figure), []).append(row)
    lines = [
        [work, ", ".join(dict.fromkeys(peer for row in rows for peer in row.peers)), _range(rows)]
        for work, rows in groups.items()
    ]
    whole = _range([row for rows in groups.values() for row in rows])
    return [
        f"Over all that [we measure](docs/performance.md), sametoken is {whole} times as fast as the fastest peer.",
        _markdown(["Work", "Against the fastest of", "Times as fast"], lines),
    ]


def _range(rows: Sequence[Row]) -> str:
    low, high = (f"{pick(row.ratio for row in rows):.2f}" for pick in (min, max))
    return low if low == high else f"{low} to {high}"


def _number(value: float) -> str:
    """Three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value or 100)))}f}"


def _markdown(heads: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (heads, *lines))
    return "\n".join([head, "|---" * len(heads) + "|", *body])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, PAGE_WIDTH, break_on_hyphens=False)


def _replace_marked(path: Path, blocks: Sequence[str]) -> None:
    body = "\n\n".join(blocks)
    text, count = MARKED.subn(lambda match: f"{match[1]}{body}\n\n{match[2]}", path.read_text(encoding="utf-8"))
    if not count:
        raise ValueError(f"{path} lacks the lines <!-- benchmarks: begin --> and <!-- benchmarks: end -->")
    path.write_text(text, encoding="utf-8")
