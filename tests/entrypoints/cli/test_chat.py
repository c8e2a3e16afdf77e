import builtins

from sametoken import SamplingParams
from sametoken.entrypoints.cli import chat
from tests.support.checkpoints import edit_json

SHORT = SamplingParams(max_tokens=6)


def replies(llm, *texts):
    conversation = llm.conversation()
    return "".join(conversation.chat(text, SHORT).text + "\n" for text in texts)


def test_replies_follow_the_history_until_it_is_reset(run, folder, llm):
    result = run("chat", folder, "--max-tokens", 6, stdin=b"one\n\ntwo\n/reset\ntwo\n/exit\nunread\n")
    assert (result.code, result.out) == (0, replies(llm, "one", "two") + replies(llm, "two"))


def test_a_full_context_gets_a_message_and_the_history_survives(run, folder, llm):
    result = run("chat", folder, "--max-tokens", 6, stdin=b"one\n" + b"x" * 250 + b"\ntwo\n")
    assert (result.code, result.out) == (0, replies(llm, "one", "two"))
    assert "the context holds 256. The message was not added, and the history is intact" in result.err


def test_ctrl_c_stops_the_reply_and_keeps_what_was_shown(llm, monkeypatch, capsys):
    shown = []

    def interrupted(*text, **options):
        if "end" in options:
            shown.append(text)
            if len(shown) == 3:
                raise KeyboardInterrupt
        builtins.print(*text, **options)

    monkeypatch.setattr(chat, "print", interrupted, raising=False)
    conversation, whole = llm.conversation(), llm.conversation().chat("one", SamplingParams(max_tokens=3))
    chat._reply(conversation._history, "one", SamplingParams(max_tokens=100))
    assert "[stopped]" in capsys.readouterr().err
    assert conversation.token_ids == whole.prompt_token_ids + whole.token_ids
    assert not conversation.chat("two", SHORT).error


def test_a_model_without_a_template_is_refused(run, folder):
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    result = run("chat", folder, stdin=b"one\n")
    assert result.code == 2
    assert "has no chat template" in result.err
