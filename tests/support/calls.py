"""Counts work, where a clock would make a test unreliable."""


def count_calls(monkeypatch, owner, name):
    """Returns a list that gains the arguments of each call to this function or method."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls
