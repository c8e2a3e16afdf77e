"""Prompts to measure with: the built-in sets, or a file of the user's."""

import json
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from ...text.lines import decode_lines

_CHAT = (
    "Write a short story about a night-shift baker who finds a letter in a sack of flour.",
    "Explain to a twelve-year-old why the seasons change.",
    "Write a Python function that groups a list of words into anagrams, and explain how it works.",
    "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive? Show your steps.",
    "I am moving to a new city for work and know nobody there. How can I make friends?",
    "Compare renting a home with buying one, for someone who may move in three years.",
    "You are a ship's captain in a storm. Tell your crew what to do.",
    "What caused the decline of the Silk Road, and what took its place?",
)

_TEXTS = (
    "Dear neighbours,\n\nThe water will be turned off on Thursday from nine untill noon, while the pipes in the cellar"
    " are replaced. Please fill a few bottles the night before, and do not run your washing machine that morning. The"
    " workers will need to recieve a key to the back door, so tell me if you can be at home. If the work takes longer"
    " than planned, I will put a note on the board by the stairs. Thank you for your patiense, and I am sorry for the"
    " trouble that this causes.",
    "The library was built in 1911 with money left by a local brewer. Its reading room has twelve tall windows, and"
    " the origional oak tables are still in use. During the floods of 1953, volunteers carried more than eight thousand"
    " books up to the attic in a single night. The building was restored ten years ago, when a lift and a seperate room"
    " for children were added. It is open every day except Monday, and membership is free for anyone who lives or"
    " works in the district.",
    "Heat the oil in a wide pan and fry the onions slowly untill they are soft. Add the garlic, the cumin and a pinch"
    " of salt, and stir for one minute. Pour in the tomatoes and the lentils, then add enough water to cover them by"
    " two fingers. Simmer for half an hour, stirring ocasionally so that nothing sticks. When the lentils are tender,"
    " stir in the spinach and the juice of half a lemon. Serve with rice or warm bread, and keep what is left in the"
    " fridge for up to three days.",
    "The team met on Tuesday to review the release. The new search page is finished, but the tests for the export"
    " feature still fail on older browsers. We agreed to postpone the launch by one week rather than ship a version"
    " that we definately know to be broken. Support will write to the customers who were promised an earlier date. The"
    " next meeting is on Friday morning, when we will go through the remaining bugs and decide wich of them must be"
    " fixed before the launch.",
)
_PROGRAMS = (
    (
        "Rename the variable `res` to `totals`",
        'def sum_by_key(rows, key, value):\n    """Add up one column for each value of another."""\n    res = {}\n'
        "    for row in rows:\n        name = row[key].strip().lower()\n        if not name:\n            continue\n"
        "        if name not in res:\n            res[name] = 0.0\n        res[name] += float(row[value])\n"
        "    ordered = sorted(res.items(), key=lambda item: item[1], reverse=True)\n"
        "    return [(name, round(total, 2)) for name, total in ordered]",
    ),
    (
        "Add type annotations",
        "class Queue:\n    def __init__(self, limit):\n        self.items = []\n        self.limit = limit\n\n"
        "    def push(self, item):\n        if len(self.items) >= self.limit:\n"
        '            raise ValueError("the queue is full")\n        self.items.append(item)\n\n'
        "    def pop(self):\n        if not self.items:\n"
        '            raise IndexError("the queue is empty")\n        return self.items.pop(0)\n\n'
        "    def size(self):\n        return len(self.items)",
    ),
    (
        "Change the port to 9090",
        '{\n  "name": "inventory",\n  "version": "2.4.1",\n  "server": {\n    "host": "localhost",\n    "port": 8080,\n'
        '    "timeout": 30\n  },\n  "database": {\n    "engine": "sqlite",\n    "path": "data/inventory.db",\n'
        '    "backups": 7\n  },\n  "logging": {\n    "level": "info",\n    "file": "logs/inventory.log"\n  },\n'
        '  "features": ["search", "export", "alerts"]\n}',
    ),
    (
        "Change the year from 2023 to 2024",
        "SELECT c.name, c.country, COUNT(o.id) AS orders, SUM(o.total) AS revenue\nFROM customers AS c\n"
        "JOIN orders AS o ON o.customer_id = c.id\nLEFT JOIN refunds AS r ON r.order_id = o.id\n"
        "WHERE o.created_at >= '2023-01-01'\n  AND o.created_at <= '2023-12-31'\n  AND r.id IS NULL\n"
        "GROUP BY c.name, c.country\nHAVING COUNT(o.id) > 3\nORDER BY revenue DESC\nLIMIT 20;",
    ),
)


def _editing() -> list[str]:
    texts = [f"Fix the spelling in this text. Reply with the whole corrected text.\n\n{text}" for text in _TEXTS]
    programs = [f"{task}. Reply with the whole code.\n\n```\n{code}\n```" for task, code in _PROGRAMS]
    return [prompt for pair in zip(texts, programs, strict=True) for prompt in pair]


def _long() -> list[str]:
    """Eight orders of the same eight documents, so that no two share a prefix."""
    documents = [*_TEXTS, *(code for _, code in _PROGRAMS)]
    orders = (documents[first:] + documents[:first] for first in range(len(documents)))
    return ["\n\n---\n\n".join([*order, "Describe each of the documents above in one sentence."]) for order in orders]


BUILT_IN = {"chat": list(_CHAT), "editing": _editing(), "long": _long()}


def load_conversations(source: str) -> list[list[Any]]:
    """A built-in set by name, or a file of JSON Lines with `messages` or `prompt`, or of text with a prompt a line."""
    if source in BUILT_IN:
        return [_as_conversation(prompt) for prompt in BUILT_IN[source]]
    try:
        lines = decode_lines(Path(source).read_bytes(), source)
    except OSError as error:
        raise ArgumentError(
            f"{source} is not one of {', '.join(BUILT_IN)}, and cannot be read: {error.strerror}"
        ) from None
    is_json = source.lower().endswith((".jsonl", ".json")) or next(iter(lines.values())).lstrip().startswith("{")
    if not is_json:
        return [_as_conversation(line) for line in lines.values()]
    return [_from_json(line, f"line {number} of {source}") for number, line in lines.items()]


def _from_json(line: str, place: str) -> list[Any]:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise ArgumentError(f"{place} is not a whole JSON object: {error}") from None
    if isinstance(row, dict) and isinstance(row.get("messages"), list) and row["messages"]:
        return list(row["messages"])
    if isinstance(row, dict) and isinstance(row.get("prompt"), str):
        return _as_conversation(row["prompt"])
    raise ArgumentError(f"{place} has neither a list of `messages` nor a `prompt`")


def _as_conversation(prompt: str) -> list[Any]:
    return [{"role": "user", "content": prompt}]
