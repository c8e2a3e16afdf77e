import pytest

from sametoken.entrypoints.measuring.workloads import BUILT_IN, load_conversations


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", ["é\n\nb\n", '{"prompt": "é"}\n{"messages": [{"role": "user", "content": "b"}]}'])
def test_every_form_of_file_gives_the_same_conversations(tmp_path, content, encoding):
    (tmp_path / "prompts").write_text(content, encoding, newline="\r\n")
    assert load_conversations(str(tmp_path / "prompts")) == [[{"role": "user", "content": text}] for text in "éb"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_set_has_eight_different_prompts(name):
    assert len({conversation[0]["content"] for conversation in load_conversations(name)}) == 8
