"""Conversations as a model's chat template writes them, up to the first word of the answer."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from ..errors import first_line
from ..progress import note

Conversation = Sequence[Mapping[str, str]]  # each turn has a "role" and a "content"

TODAY = datetime(2025, 1, 1, tzinfo=UTC)  # for templates that print the date, which would change results
# Stand-ins that show where a template puts each text. Digits survive its trimming and changes of case.
SYSTEM, REQUEST, ANSWER = "50917364", "61028475", "72139586"
# <think>, <seed:think>, [THINK], ◁think▷ and the like, at the end of a text.
OPEN_REASONING = re.compile(r"([<\[◁])((?:\w+:)?(?:think|thought|reason)\w*[>\]▷])(\s*)\Z", re.IGNORECASE)


def _date_macro() -> str:
    """`strftime_now` in Jinja, since transformers passes no function to a template."""
    codes = {f"%{letter}": TODAY.strftime(f"%{letter}") for letter in "aAbBcdefFHIjmMpSTxXyYzZ"}
    codes |= {f"%-{code[1]}": value.lstrip("0 ") or "0" for code, value in codes.items()}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _without_system(conversation: Conversation) -> Conversation:
    """With the system's text at the head of the first user turn."""
    texts = [message["content"] for message in conversation if message["role"] == "system"]
    rest = [message for message in conversation if message["role"] != "system"]
    if not texts:
        return rest
    if rest and rest[0]["role"] == "user":
        texts.append(rest.pop(0)["content"])
    return [turn("user", "\n\n".join(texts)), *rest]


def _close_reasoning(text: str) -> str:
    return OPEN_REASONING.sub(r"\1\2\3\3\1/\2\3\3", text)


class Chat:
    """Learns from sample conversations how a template treats them, so that a real one is rendered only once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._noted = tokenizer, False
        self.after_answer = ""  # what the template writes after the assistant's text
        self._works = False
        try:
            self._study()
            self._works = True
        except Exception as error:  # a template is a program, and raises what it likes
            self._note(error)

    def opening(self, conversation: Conversation) -> str | None:
        """The text up to the first word of the assistant's next answer; None if the template fails."""
        if not self._works:
            return None
        try:
            text = self._render(conversation if self._takes_system else _without_system(conversation))
        except Exception as error:
            self._note(error)
            return None
        if text.endswith(self._prompt):
            text = text.removesuffix(self._prompt) + self._lead
        return _close_reasoning(text)

    def _render(self, conversation: Conversation, prompt: bool = True, thinking: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            list(conversation),
            chat_template=self._template,
            add_generation_prompt=prompt,
            enable_thinking=thinking,
            tokenize=False,
        )

    def _study(self) -> None:
        self._template = self._tokenizer.get_chat_template()
        if "strftime_now" in self._template:
            self._template = _date_macro() + self._template
        asked = [turn("user", REQUEST)]
        prompted = self._render(asked)
        if REQUEST not in prompted:
            raise ValueError("it leaves out the user's text")
        answered = self._render([*asked, turn("assistant", ANSWER)], prompt=False)
        before, found, self.after_answer = answered.partition(ANSWER)
        # What follows the request when the model is to write, and what leads from it to the text of a finished answer.
        self._prompt, lead = (text.rpartition(REQUEST)[2] for text in (prompted, before))
        # A prompt can stop short of the answer (before a channel marker) or beyond it (inside a reasoning block). It is
        # trusted only if the template always writes it, or has written it with reasoning turned off.
        trusted = prompted == self._render(asked, prompt=False) or prompted != self._render(asked, thinking=True)
        if not found or lead == self._prompt or (trusted and not lead.startswith(self._prompt)):
            self._lead = self._prompt
        else:
            self._lead = lead.rstrip(" ")  # a space belongs to the next word's token
        try:
            self._takes_system = SYSTEM in self._render([turn("system", SYSTEM), *asked])
        except Exception:
            self._takes_system = False

    def _note(self, error: Exception) -> None:
        if not self._noted:
            note(f"The model's chat template fails ({first_line(error)}); going on without the chats that need it.")
        self._noted = True
