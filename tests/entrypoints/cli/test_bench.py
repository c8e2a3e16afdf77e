import json
import re
import time

import pytest

from sametoken.backends.cpu import limits, passes
from sametoken.entrypoints.measuring import speed

QUICK = ("--max-tokens", 8, "--ignore-eos", "--repeats", 1)


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(limits, "_NUM_FLOATS", 1 << 20)
    monkeypatch.setattr(limits, "_NUM_ROUNDS", 100)


@pytest.fixture
def passes_of_an_hour(monkeypatch):
    """Each pass of a measured run moves the clock on so far that the machine's own speed does not show."""
    hours, clock, run_pass, measure = [], time.perf_counter, passes.CpuBatchPass.__call__, speed.measure
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    monkeypatch.setattr(passes.CpuBatchPass, "__call__", lambda *given: hours.append(1) or run_pass(*given))
    monkeypatch.setattr(speed, "measure", lambda *given: hours.clear() or measure(*given))


def test_each_batch_size_gets_a_row_whose_figures_agree(run, folder, passes_of_an_hour):
    result = run("bench", folder, *QUICK, "--batch-size", 1, "--batch-size", 11, "--json", "--draft", "none")
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert [(row["batch_size"], row["acceptance"]) for row in rows] == [(1, None), (11, None)]
    single = rows[0]
    seconds = (single["first_token_seconds"], 7 / single["decode_tokens_per_second"], 8 / single["tokens_per_second"])
    assert seconds == pytest.approx((3600, 7 * 3600, 8 * 3600), rel=0.01)
    assert single["bandwidth_share"] * single["bytes_per_second"] / single["decode_tokens_per_second"] == pytest.approx(
        2 * (2 * (128 * 72 + 96 * 72 + 320 * 72 + 96 * 152) + 320 * 72)  # the padded matrices, in bfloat16
    )


def test_the_table_shows_acceptance(run, folder):
    result = run(
        "bench", folder, *QUICK, "--batch-size", 2, "--draft", folder, "--draft-tokens", 1, "--quantize", "int4"
    )
    heading, row = result.out.splitlines()
    assert row[: heading.index("accepted") + len("accepted")].endswith("100%")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"text": "b"}\n', "line 3 of .* has neither"),
        ('{"prompt": "a"}\n{"prompt": \n', "line 2 of .* is not a whole JSON object"),
        ("\n", "is empty"),
        (None, "is not one of chat, editing, long, and cannot be read"),
    ],
)
def test_a_bad_prompts_file_is_named(run, folder, tmp_path, content, message):
    if content:
        (tmp_path / "prompts").write_text(content)
    result = run("bench", folder, "--prompts", tmp_path / "prompts")
    assert result.code == 2
    assert re.search(message, result.err)


@pytest.mark.parametrize("flags", [(), ("--quantize", "int8")])
def test_only_a_quantised_model_has_a_share_of_the_integer_peak(run, folder, flags):
    row = json.loads(run("bench", folder, *QUICK, "--batch-size", 1, "--json", "--draft", "none", *flags).out)
    operations = row["fma_share"] * row["flops"]
    assert row["integer_share"] == (pytest.approx(operations / row["integer_ops"]) if flags else None)
