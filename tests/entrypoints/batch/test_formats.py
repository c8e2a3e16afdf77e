"""Parquet, other encodings, and what a job says of rows that are not what they seem."""

import datetime
import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.checkpoints import SCHEMA
from tests.support.server import wait_until

CSV = "id,prompt\n1,Hello\n2,Grüße\n"
STORED = Path(__file__).parent
UNCORRECTED = "```csv\nprompt,Größe\na,1\nb</s><s>c,2\n```\n".encode("cp1252")


@pytest.fixture
def batch(run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(name, data, *flags, output="out.jsonl"):
        if data is not None:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
            (tmp_path / output).unlink(missing_ok=True)
        return run("batch", checkpoint(), name, "-o", output, "--max-tokens", 6, *flags)

    return batch


def records(name="out.jsonl"):
    with open(name, "rb") as lines:
        return list(map(json.loads, lines))


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_row_that_is_cut_off_within_its_json_is_an_error_and_is_counted(batch):
    rows = jsonl({"prompt": "a"}, {"prompt": "a", "max_tokens": 99})
    for data in (rows, None):  # and again when it resumes
        result = batch("a.jsonl", data, "--json-schema", json.dumps(SCHEMA))
        assert (result.code, "1 failed (1 cut off" in result.err) == (1, True)
    cut, whole = records()
    assert (cut["error"]["code"], len(cut["token_ids"]), whole["error"]) == ("cut_off", 6, None)


def test_a_near_miss_of_a_parameter_is_warned_of_once(batch, caplog):
    batch("a.jsonl", jsonl(*[{"prompt": "a", "max_new_tokens": 3, "temprature": 1, "topic": "b", "seed": 1}] * 3))
    assert [message.split()[-1] for message in caplog.messages] == ["'max_tokens'?", "'temperature'?"]
    caplog.clear()
    batch("a.csv", "prompt,temperature\na,1\n")
    assert "Only JSON Lines and Parquet rows have parameters" in caplog.text


def test_a_header_in_another_encoding_is_refused_until_that_is_named(batch):
    data = "prompt,Größe\nGrüße,1\n".encode("cp1252")
    result = batch("a.csv", data)
    assert (result.code, "header" in result.err, "--encoding" in result.err) == (2, True, True)
    assert batch("a.csv", data, "--encoding", "cp1252").code == 0
    assert records()[0]["columns"] == {"prompt": "Grüße", "Größe": "1"}
    assert "no encoding of text" in batch("a.csv", data, "--encoding", "hex").err


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", '{"prompt": "a"}\n'), ("a.txt", "a\nb\n")])
def test_a_markdown_fence_around_a_file_is_no_row(batch, name, text):
    batch(name, text)
    expected = records()
    for before, after in [
        ("```csv\n", "```\n"),
        *[("Here it is:\n\n```\n", "```\nAnything else?")] * (name == "a.csv"),
    ]:
        assert batch(name, before + text + after).code == 0
        assert records() == expected


def test_a_fence_within_a_cell_stays(batch):
    batch("a.csv", '```\nprompt\n"Fix:\n```\nx\n```"\nb\n```\n')
    assert [each["columns"]["prompt"] for each in records()] == ["Fix:\n```\nx\n```", "b"]


def test_other_binary_formats_are_named(batch, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    assert "is a spreadsheet" in batch("a.xlsx", None).err
    assert "gzip" in batch("a.csv", gzip.compress(CSV.encode())).err
    assert "cannot be read as Parquet" in batch("a.parquet", b"PAR1\x15 cut short").err
    assert "not .xlsx" in batch("a.csv", CSV, output="out.xlsx").err


def test_parquet_rows_give_the_results_of_json_lines_and_keep_their_columns(batch):
    rows = [
        {"id": 1, "prompt": "a", "messages": None, "max_tokens": None},
        {"id": 2, "prompt": None, "messages": [{"role": "user", "content": "b"}], "max_tokens": 3},
    ]
    batch("a.jsonl", jsonl(*rows))
    table = pyarrow.Table.from_pylist([row | {"day": datetime.date(2001, 2, 3), "text": b"\xff"} for row in rows])
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=1)
    assert batch("a.parquet", None, output="out.parquet").code == 0
    written = pyarrow.parquet.read_table("out.parquet")
    for name in ("text", "token_ids", "logprobs", "usage", "error"):
        assert written[name].to_pylist() == [each[name] for each in records()]
    assert [written[name] for name in ("id", "day", "input_text")] == [table[name] for name in ("id", "day", "text")]
    assert "2 reused" in batch("a.parquet", None, "--reuse", "out.parquet", output="again.jsonl").err


def test_a_schemas_fields_become_columns_and_mixed_values_text(batch):
    rows = jsonl({"prompt": "a", "size": 1, "max_tokens": 99}, {"prompt": "b", "size": {}})
    batch("a.jsonl", rows, "--json-schema", json.dumps(SCHEMA), output="out.parquet")
    whole, cut = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert {"ok": whole["ok"], "word": whole["word"], "size": whole["output_size"]} == json.loads(whole["text"])
    assert (whole["size"], cut["size"], cut["ok"], "max_tokens" in cut["error"]) == ("1", "{}", None, True)


def test_an_openai_lines_schema_gives_columns_through_a_reference(batch):
    body = {"prompt": "a", "max_tokens": 99, "json_schema": {"$ref": "#/$defs/a", "$defs": {"a": SCHEMA}}}
    batch("a.jsonl", jsonl({"custom_id": "a", "url": "/v1/completions", "body": body}), output="out.parquet")
    assert pyarrow.parquet.read_table("out.parquet")["size"].to_pylist() in ([1], [22])


def test_reuse_leaves_out_what_an_earlier_release_may_have_got_wrong(batch):
    continued = {"messages": [{"role": "assistant", "content": "a"}], "continue_final_message": True}
    batch("a.jsonl", jsonl({"prompt": "a"}, continued))
    assert ", 1 reused" in batch("a.jsonl", None, "--reuse", "out.jsonl", output="again.jsonl").err


def test_a_parquet_output_resumes_after_a_kill_to_the_same_bytes(batch, checkpoint, tmp_path):
    batch("a.txt", "".join(f"Row {n}\n" for n in range(1100)), output="whole.parquet")
    command = [sys.executable, "-m", "sametoken", "batch", checkpoint(), "a.txt", "-o", "out.parquet"]
    with subprocess.Popen([*command, "--max-tokens", "6", "--max-num-seqs", "1"]) as process:
        wait_until(lambda: any(each.stat().st_size for each in tmp_path.glob("out.parquet.journal")))
        process.kill()
    assert not (tmp_path / "out.parquet").exists()
    assert "already there" in batch("a.txt", None, output="out.parquet").err
    assert "1100 already there" in batch("a.txt", None, output="out.parquet").err
    assert "other settings" in batch("a.txt", None, "--raw", output="out.parquet").err
    assert (tmp_path / "out.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.txt", "out.parquet", "whole.parquet"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_job_from_before_the_corrections_ends_as_it_would_have(batch, tmp_path, output):
    """`d9a106c` wrote the stored file, as JSON Lines under any name."""
    whole = (STORED / "before-corrections.jsonl").read_bytes()
    (tmp_path / "a.csv").write_bytes(UNCORRECTED)
    (tmp_path / output).write_bytes(whole.splitlines(keepends=True)[0])
    assert "1 already there" in batch("a.csv", None, "--json-schema", json.dumps(SCHEMA), output=output).err
    assert (tmp_path / output).read_bytes() == whole


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("m in -o out --ray head", "head:6379"),
        ("--ray head --workers 2 m in -o out", "head:6379"),
        ("m in -o out --ray head:1", "head:1"),
        ("--raw --ray m in -o out", "local"),
        ("m -o out --ray in", "local"),
        ("m in -o out --ray", "local"),
    ],
)
def test_a_ray_address_needs_no_port(arguments, expected, checkpoint, run, tmp_path, monkeypatch):
    def note(address, *others):
        raise OSError(f"at {address}")

    monkeypatch.setattr("sametoken.entrypoints.batch.cluster._connected", note)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").symlink_to(checkpoint())
    (tmp_path / "in").write_text("a")
    assert run("batch", *arguments.split()).err == f"error: at {expected}\n"


SHARES = """
import sys
from sametoken.entrypoints.batch.cluster import start_local_ray
start_local_ray(4)
import ray
from sametoken.ray import Generate

class Probe(Generate):
    def share(self):
        return self._engine.models.memory_share

print(ray.get(ray.remote(num_cpus=1)(Probe).remote(sys.argv[1]).share.remote()), Probe(sys.argv[1]).share())
"""


def test_ray_actors_share_out_the_machines_memory(checkpoint):
    result = subprocess.run([sys.executable, "-c", SHARES, checkpoint()], capture_output=True, text=True)
    assert result.stdout.split() == ["0.25", "1.0"], result.stderr
