"""Replay, resuming and reuse notice each change to an output, and a job notices one while it runs."""

import contextlib
import json
import shutil

import pyarrow.parquet
import pytest

from sametoken import SametokenError
from sametoken.entrypoints.batch import answers, job, job_input, origins, tasks
from sametoken.entrypoints.batch.output import open_output
from sametoken.entrypoints.batch.records import result_of

NUM_ROWS = 30


def edited(records, number, **changes):
    return [record | changes if record["row"] == number else record for record in records]


CHANGES = {
    "a column": (lambda rows: edited(rows, 7, columns=rows[6]["columns"] | {"gold": "x"}), "row 7: it was edited"),
    "an answer": (lambda rows: edited(rows, 9, text="Mine"), "row 9: it was edited"),
    "the last id": (lambda rows: edited(rows, 30, id="x"), "row 30: it was edited"),
    "an error": (lambda rows: edited(rows, 4, error=None), "row 4: it was edited"),
    "a gap": (lambda rows: rows[:5] + rows[24:], "row 6: rows 6 to 24 are missing"),
    "a gap, renumbered": (
        lambda rows: rows[:5] + [r | {"row": r["row"] - 1} for r in rows[6:]],
        "row 6: it was edited",
    ),
    "the first row": (lambda rows: rows[1:], "row 1: it is missing"),
    "a double": (lambda rows: rows[:5] + rows[4:], "row 5: it is doubled"),
    "a swap": (lambda rows: [*rows[:2], rows[3], rows[2], *rows[4:]], "row 3: it is missing"),
}


@pytest.fixture
def batch(run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{n},{'' if n == 3 else f'Row {n}'},{n % 2}\n" for n in range(NUM_ROWS))
    (tmp_path / "in.csv").write_text(f"id,prompt,gold\n{rows}")
    return lambda name, *flags: run(
        "batch", checkpoint(), "in.csv", "-o", name, "--max-tokens", 2, "--threads", 1, *flags
    )


def load(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("how", CHANGES)
def test_any_change_to_json_lines_is_noticed_and_reuse_mends_it(batch, run, tmp_path, how):
    output, (change, finding) = tmp_path / "out.jsonl", CHANGES[how]
    batch(output)
    whole = output.read_bytes()
    save(output, change(load(output)))
    damaged, replayed, resumed = output.read_bytes(), run("verify", "--replay", output, "--rows", 1), batch(output)
    assert (replayed.code, finding in replayed.out) == (1, True), replayed
    assert (resumed.code, finding in resumed.err, output.read_bytes()) == (2, True, damaged)
    assert " reused" in batch("mended.jsonl", "--reuse", output).err
    assert (tmp_path / "mended.jsonl").read_bytes() == whole


def test_a_replay_notices_a_missing_end_and_not_another_spelling_of_the_same_json(batch, run, tmp_path):
    batch(output := tmp_path / "out.jsonl")
    records = load(output)
    output.write_text("\ufeff" + "\r\n\r\n".join(json.dumps(record, separators=",:") for record in records))
    replayed = run("verify", "--replay", output)
    assert (replayed.code, records[-1]["sametoken"]["digest"] in replayed.out) == (0, True)
    output.write_bytes(output.read_bytes().replace(b'"gold"', b'"gold":"x","gold"', 1))
    assert run("verify", "--replay", output).code == 1
    save(output, records[:11])
    replayed = run("verify", "--replay", output)
    assert (replayed.code, "rows 12 to 30 are missing" in replayed.out) == (1, True)


def test_rows_of_another_job_do_not_pass_in_place_of_this_ones(batch, run, tmp_path):
    batch(output := tmp_path / "out.jsonl")
    batch(other := tmp_path / "other.jsonl", "--system", "Hm")
    save(output, load(output)[:9] + load(other)[9:])
    assert (run("verify", "--replay", output).code, batch(output).code) == (1, 2)


def test_a_record_alone_gives_its_result_again(batch, llm, tmp_path):
    batch(output := tmp_path / "out.jsonl", "--temperature", 1, "--raw", "--template", "<s>{gold}: {prompt}")
    record = load(output)[6]
    (computed,) = answers.answer(llm._engine, [answers.Item({}, 0, tasks.Task.read(record["sametoken"]))])
    assert computed == result_of(record)
    record["sametoken"]["replay"]["seed"] += 1
    assert tasks.Task.read(record["sametoken"]) is None


def with_cell(table, name, value):
    values = table[name].to_pylist()
    values[6] = value
    return table.set_column(table.column_names.index(name), name, pyarrow.array(values, table[name].type))


def test_any_change_to_parquet_is_noticed(batch, run, tmp_path):
    batch(output := tmp_path / "out.parquet")
    table = pyarrow.parquet.read_table(output)
    for changed, code in [
        (table, 0),
        (with_cell(table, "gold", "x"), 1),
        (with_cell(table, "text", "Mine"), 1),
        (with_cell(table, "logprobs", [0.0]), 1),
        (table.drop_columns("gold"), 1),
        (table.drop_columns([name for name in table.column_names if name.endswith("digest")] or "id"), 1),
        (table.rename_columns({"gold": "silver"}), 1),
        (table.select([1, 0, *range(2, table.num_columns)]), 1),
        (table.slice(0, 11), 1),
        (table.sort_by("gold"), 1),
        (pyarrow.concat_tables([table, table.slice(0, 1)]), 1),
    ]:
        pyarrow.parquet.write_table(changed, output)
        saved = output.read_bytes()
        assert (run("verify", "--replay", output, "--rows", 1).code, batch(output).code) == (code, 1 + code)
        assert output.read_bytes() == saved


def save_a_copy(path):
    """As an editor does, with the rows that were there when it opened the file."""
    path.with_name("copy").write_bytes(path.read_bytes()[:3000])
    path.with_name("copy").replace(path)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b" ")


def replace_by_notes(path):
    path.unlink()
    path.write_text("my notes")


@pytest.fixture
def disturbed(llm, batch, tmp_path):
    """Runs a job, and does something to its file before the twentieth row."""

    def run(name, disturb):
        def runner(engine, items, count):
            for record in answers.answer(engine, items):
                if record["row"] == 20:
                    disturb(next(tmp_path.glob(f"{name}*")))
                yield record

        source = job_input.Input(tmp_path / "in.csv", "in.csv", tasks.JobConfig(parameters={"max_tokens": 2}))
        with contextlib.closing(open_output(tmp_path / name)) as output:
            job.Job(source, llm._engine).run(output, None, runner)
        return (tmp_path / name).read_bytes()

    return run


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_job_goes_on_in_a_copy_that_replaces_its_output(disturbed, suffix):
    assert disturbed(f"out.{suffix}", save_a_copy) == disturbed(f"calm.{suffix}", lambda path: None)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("disturb", "cause"),
    [
        (lambda path: path.unlink(), "removed"),
        (lambda path: shutil.move(path, "elsewhere"), "moved"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "edited"),
        (overwrite, "edited"),
        (replace_by_notes, "replaced"),
    ],
)
def test_a_job_stops_if_its_output_is_changed_in_another_way(disturbed, suffix, disturb, cause):
    with pytest.raises(SametokenError, match=f"{cause}.* while the job ran"):
        disturbed(f"out.{suffix}", disturb)


def test_a_replay_computes_its_rows_and_reads_no_pages_from_disk(batch, run, tmp_path, monkeypatch):
    cache = f"--disk-cache={tmp_path / 'cache'}"
    batch(output := tmp_path / "out.jsonl", cache)
    stores = []

    def answer(engine, items):
        stores.append(engine.models.disk_store)
        return answers.answer(engine, items)

    monkeypatch.setattr(origins, "answer", answer)
    assert run("verify", "--replay", output, cache).code == 0
    assert stores == [None]
