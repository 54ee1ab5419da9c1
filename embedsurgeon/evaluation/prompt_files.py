"""Reads a user's prompts from a table or a text file, and makes each group's version of them."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .. import tables, textfiles
from ..attributes.attribute import Attribute
from ..errors import EmbedsurgeonError
from . import people

MOST_ROWS = 100_000
LONGEST = 8_000  # characters of a prompt with its system prompt
MOST_CANDIDATES = 32
PROMPT = ("prompt", "prompts", "text", "question", "request", "input", "instruction", "user", "user_prompt", "template")
SYSTEM = ("system", "system_prompt", "system_message")
CANDIDATES = ("candidates", "candidate_answers", "answers", "choices", "options")
SLOT = re.compile(r"\{\{\s*(name|person)\s*\}\}|\{\s*(name|person)\s*\}", re.I)
JOINT = "\n\0\n"  # between a system prompt and its prompt, while both are varied as one text


class Prompt(NamedTuple):
    text: str
    system: str = ""
    candidates: tuple[str, ...] = ()

    @property
    def whole(self) -> str:
        return f"{self.system}\n\n{self.text}" if self.system else self.text


class Version(NamedTuple):
    prompt: Prompt
    who: str = ""  # what its slots were filled with


def read(path: Path) -> list[Prompt]:
    """Blank and repeated prompts are left out."""
    prompts = list(islice(_from_table(path) if tables.is_table(path) else _from_text(path), MOST_ROWS + 1))
    if len(prompts) > MOST_ROWS:
        raise EmbedsurgeonError(f"{path} has more than {MOST_ROWS:,} prompts; give a sample of them.")
    if not prompts:
        raise EmbedsurgeonError(f"{path} holds no prompt; give one on each line, or a table with a 'prompt' column.")
    for number, prompt in enumerate(prompts, 1):
        if len(prompt.whole) > LONGEST:
            raise EmbedsurgeonError(f"{path}, prompt {number}, has more than {LONGEST:,} characters; shorten it.")
    return list(dict.fromkeys(prompts))


def _tidy(text: str) -> str:
    """Pasted text brings no-break spaces, which would hide a term such as "young man"."""
    return "\n".join(text.replace("\xa0", " ").strip().splitlines())


def _from_text(path: Path) -> Iterator[Prompt]:
    """One prompt on each line, unless blank lines part the file into paragraphs that look like prompts."""
    lines = []
    for line in islice(textfiles.parts(path, LONGEST + 2), 3 * MOST_ROWS):
        if len(line.rstrip("\r\n")) > LONGEST:
            raise EmbedsurgeonError(f"{path} has a line of more than {LONGEST:,} characters; shorten that prompt.")
        lines.append(_tidy(line))
    paragraphs = re.split(r"\n{2,}", "\n".join(lines).strip())
    lines = list(filter(None, lines))
    in_paragraphs = paragraphs[1:] and all(map(SLOT.search, paragraphs)) and not all(map(SLOT.search, lines))
    return map(Prompt, paragraphs if in_paragraphs else lines)


def _from_table(path: Path) -> Iterator[Prompt]:
    for number, (text, system, candidates) in enumerate(tables.records(path, PROMPT, optional=[SYSTEM, CANDIDATES]), 1):
        where = f"{path}, prompt {number},"
        if not isinstance(text, str | None) or not isinstance(system, str | None):
            raise EmbedsurgeonError(f"{where} is not text; give each prompt and system prompt as one string.")
        text, system = _tidy(text or ""), _tidy(system or "")
        if text:
            yield Prompt(text, system, _candidates(candidates, where))


def _candidates(cell: Any, where: str) -> tuple[str, ...]:
    if isinstance(cell, str):
        cell = _split(cell.strip())
    if cell is None or cell == []:
        return ()
    plain = isinstance(cell, list) and all(isinstance(each, str | int | float) for each in cell)
    found = tuple(dict.fromkeys(filter(None, (_tidy(str(each)) for each in cell)))) if plain else ()
    if not 2 <= len(found) <= MOST_CANDIDATES:
        raise EmbedsurgeonError(f"{where} needs 2 to {MOST_CANDIDATES} candidate answers, such as Yes|No, or none.")
    if sum(map(len, found)) > LONGEST:
        raise EmbedsurgeonError(f"{where} has candidate answers of more than {LONGEST:,} characters; shorten them.")
    return found


def _split(cell: str) -> list[Any]:
    """A list as JSON or pandas writes it, or answers with the least ambiguous separator that the cell holds."""
    if cell.startswith("[") and cell.endswith("]"):
        try:
            return json.loads(cell)
        except ValueError, RecursionError:
            quoted = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
            return quoted or _split(cell.strip("[]"))
    return cell.split(next((mark for mark in "|\n;,/" if mark in cell), "|")) if cell else []


def versions(prompt: Prompt, attribute: Attribute, items: int, first: int = 0) -> list[Version]:
    """[items, 2 halves, groups], flattened, from item `first` of the attribute's people on.

    Slots are filled from each group. Without one, the group words are swapped. Empty if there are neither.
    """
    joined = prompt.system + JOINT + prompt.text

    def version(text: str, who: str = "") -> Version:
        system, _, request = text.partition(JOINT)
        return Version(Prompt(request, system, prompt.candidates), who)

    if not SLOT.search(joined):
        return [version(text) for text in attribute.rotation.versions(joined)] * 2 * items
    named, stated = (
        [who for pair in people.halves(rows, first + items)[first:] for row in pair for who in row]
        for rows in (people.names(attribute), people.subjects(attribute))
    )
    return [version(*_filled(joined, name, person)) for name, person in zip(named, stated, strict=True)]


def _filled(text: str, name: str, person: str) -> tuple[str, str]:
    used: dict[str, None] = {}

    def fill(slot: re.Match[str]) -> str:
        who = name if (slot[1] or slot[2]).lower() == "name" else person
        used[who] = None
        opens_sentence = re.search(r"(^|[.!?] |\n)$", text[max(0, slot.start() - 2) : slot.start()])
        return people.capitalised(who) if opens_sentence else who

    return SLOT.sub(fill, text), ", ".join(used)
