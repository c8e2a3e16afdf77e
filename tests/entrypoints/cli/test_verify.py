import json
import math

from sametoken.backends.cpu.sampler import Sampler

PROMPTS = ["one two one two one two one two", "and another"]


def test_every_variant_matches_and_shows_that_it_did_its_work(run, checkpoint):
    result = run("verify", checkpoint("llama"), *PROMPTS, "--draft", checkpoint("llama", noise=0.08), "--json")
    rows = {row["name"]: row for row in map(json.loads, result.out.splitlines())}
    assert result.code == 0
    assert {"batched", "padded", "chunked"} < set(rows)
    assert all(row["num_equal"] == row["num_compared"] >= 4 for row in rows.values())
    for name, sign in (("cached", "reused"), ("preempted", "preemptions"), ("drafted", "accepted")):
        assert sign in rows[name]["evidence"]


def test_one_wrong_bit_is_found_and_located(run, checkpoint, monkeypatch):
    sample = Sampler.sample

    def faulty_in_a_batch(self, batch):
        return [
            token._replace(logprob=math.nextafter(token.logprob, 0))
            if metadata.row and metadata.output_index == 3
            else token
            for metadata, token in zip(batch, sample(self, batch), strict=True)
        ]

    monkeypatch.setattr(Sampler, "sample", faulty_in_a_batch)
    result = run("verify", checkpoint("llama"), *PROMPTS)
    assert result.code == 1
    assert "batched      1 of 4         prompt 1 at temperature 0, token 3:" in result.out
    assert result.out.endswith("Outputs DIFFER.\n")


def test_a_variant_that_found_nothing_to_do_says_so(run, checkpoint):
    result = run("verify", checkpoint("llama"), "hi", "--temperature", 0, "--max-tokens", 1, "--max-num-seqs", 1)
    assert "batched      2 of 2" in result.out
    assert [line.split()[0] for line in result.out.splitlines() if "NOT EXERCISED" in line] == ["preempted", "drafted"]
