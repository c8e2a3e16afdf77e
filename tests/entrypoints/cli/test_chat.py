import builtins
import datetime

from sametoken import SamplingParams
from sametoken.entrypoints.cli import chat
from tests.support.checkpoints import TEMPLATE, edit_json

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


def test_a_template_that_states_the_date_gets_todays_and_it_is_reported(run, folder):
    template = "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE
    flags, days = ("--chat-template", template, "--max-tokens", 12), [datetime.date.today().isoformat()]
    result = run("chat", folder, *flags, stdin=b"Hi")
    days.append(datetime.date.today().isoformat())  # in case midnight has passed
    (day,) = {each for each in days if f"today is {each}" in result.err}
    assert result.out == run("chat", folder, *flags, "--today", day, stdin=b"Hi").out
    assert result.out != run("chat", folder, *flags, "--today", "2024-07-26", stdin=b"Hi").out
    assert "today" not in run("chat", folder, "--max-tokens", 2, stdin=b"Hi").err
