"""A served chat template is told the real date. Elsewhere it gets a fixed one, so that a script repeats."""

import datetime
from typing import Any

from ..openai.protocol import Body, ChatBody


def set_today(body: Body) -> None:
    """Gives a chat the machine's local date, unless it names its own."""
    if isinstance(body, ChatBody) and body.chat_template_kwargs.get("today") is None:
        body.chat_template_kwargs = body.chat_template_kwargs | {"today": datetime.date.today().isoformat()}


def today_field(body: Body) -> dict[str, Any]:
    """What a response says of the date, so that its request can be replayed on another day."""
    return {"today": body.chat_template_kwargs["today"]} if isinstance(body, ChatBody) else {}
