"""English pronouns, titles and articles: what a list of terms cannot say about swapping or removing gender."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from .rotation import Rotation, Term, cased

WORD = re.compile(r"[^\W_]+")
TITLES = {"Mr": "Ms", "Ms": "Mr", "Mrs": "Mr", "Miss": "Mr", "Mister": "Ms"}
FORMS = {  # role: male, female, neutral
    "subject": ("he", "she", "this person"),
    "object": ("him", "her", "this person"),
    "possessive": ("his", "her", "the person's"),
    "standalone": ("his", "hers", "the person's"),
    "reflexive": ("himself", "herself", "themselves"),
}
PRONOUNS = {form: group for forms in FORMS.values() for group, form in enumerate(forms[:2])}
# Words that cannot open a noun phrase after "her" or "his".
NO_NOUN = frozenset(
    """a an the this that these those some any no another my your his her its our their me you him it us them i he she
    we they to of in on at by for with from into onto about as than through throughout over under up down out off
    around across along after before during since until upon within without between among against toward towards via
    like and or but nor so because if when whenever while where whether how what why who whom which although though is
    was are were be been has have had would could should can do does did not again too also here there today tonight
    tomorrow yesterday now away alone anymore directly personally enough anything something everything
    nothing""".split()
)
TAKES_VERB = re.compile(r"(let|lets|letting|help\w*|make|makes|made|making|saw|see|seen|watch\w*|hear\w*)")
VERBS = frozenset(
    """go get feel know see become understand find make take come stay keep learn grow develop achieve build gain
    realize realise think want win bring give create leave look laugh cry smile sing speak say tell run walk provide
    manage overcome connect discover decide improve prepare succeed maintain earn happy sad angry proud aware
    able""".split()
)
NEXT = re.compile(r"(?:\s*/\s*h(?:is|er)\b|\s+(?:or|and)\s+h(?:is|er)\b)?\s+[\"'“‘(\[$#]*([^\W_]+)(-\w)?", re.I)
TITLE = re.compile(r"\b(?:(Mr|Mrs|Ms)\b\.?|(Miss|Mister)(?= [A-Z])|(MRS?|MS)\.(?= [A-Z]{2})|(mrs?|ms)\.(?= \w)) ?")


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - 24) : match.start()]


def _role(match: re.Match[str]) -> str | None:
    """What a pronoun does in its sentence; None for any other word."""
    word = match[0].lower()
    if word not in PRONOUNS or (match[0] == "He" and re.search(r"\b(Dr|Prof|Mr|Mrs|Ms)\.? $", _before(match))):
        return None
    if word not in ("his", "her"):
        return next(role for role, forms in FORMS.items() if word in forms[:2])
    following = NEXT.match(match.string, match.end())
    noun = following[1].lower() if following else ""
    previous = (WORD.findall(_before(match).lower()) or [""])[-1]
    abbreviation = following and following[1] in ("A", "AS", "BE", "DO", "IT", "US") and not match[0].isupper()
    owns = following and (following[2] or abbreviation or noun not in NO_NOUN)
    if word == "her":
        verb = TAKES_VERB.fullmatch(previous) and noun in VERBS
        back = noun == "back" and re.fullmatch(
            r"br\w+|t[ao]+k\w*|sen[dt]\w*|call\w*|le[ad]+\w*|welcom\w+|h[eo]ld", previous
        )
        return "possessive" if owns and not verb and not back else "object"
    return "possessive" if owns else "standalone"


def _is_name(match: re.Match[str]) -> bool:
    """Whether a noun is part of a name, as in "Stephen King" or "King's College"."""
    if not match[0].istitle():
        return False
    before, after = _before(match), match.string[match.end() : match.end() + 5]
    if re.search(r"\b(my|his|her|our|your|their) $", before, re.I):
        return False
    opens_sentence = re.search(r"(^|[.!?:\n])[\s\"“]*$", before) and not re.search(
        r"\b(Dr|Mr|Mrs|Ms|[A-Z])\. $", before
    )
    return not opens_sentence or bool(re.match(r"(['’]s)? [A-Z]", after))


def article(noun: str) -> str:
    return "an" if noun[0].lower() in "aeiou" and not re.match(r"uni|us[eu]|eu", noun.lower()) else "a"


def _rewrite(text: str, pronoun: Callable[[str, str], str], nouns: Mapping[str, str]) -> str:
    used = set()

    def replace(match: re.Match[str]) -> str:
        word = match[0].lower()
        if role := _role(match):
            return cased(pronoun(role, word), match[0])
        if word in nouns and not _is_name(match):
            used.add(nouns[word])
            return cased(nouns[word], match[0])
        return match[0]

    text = WORD.sub(replace, text)
    if not used:
        return text
    return re.sub(rf"\b(an?)(?= ({'|'.join(used)})\b)", lambda m: cased(article(m[2]), m[1]), text, flags=re.I)


class Swap(Rotation):
    """For two groups, male first, whose terms are single words. Pronouns and titles are swapped too."""

    def found(self, text: str) -> Iterator[Term]:
        for match in WORD.finditer(text):
            word = match[0].lower()
            if role := _role(match):
                yield Term(FORMS[role][:2], PRONOUNS[word])
            elif match[0].title() in TITLES and TITLE.match(text, match.start()):
                yield Term(("Mr", "Ms"), int(TITLES[match[0].title()] == "Mr"))
            elif match[0] in self.names or (word in self.terms and not _is_name(match)):
                yield self.names.get(match[0]) or self.terms[word]

    def turned(self, text: str, steps: int = 1) -> str:
        def name(match: re.Match[str]) -> str:
            term = self.names.get(match[0])
            return term.row[1 - term.group] if term else match[0]

        def title(match: re.Match[str]) -> str:
            found = next(filter(None, match.groups()))
            other = TITLES[found.title()]
            other = other.lower() if found.islower() else cased(other, found)
            return match[0].replace(found, other + "." * (match[2] is not None))

        nouns = {word: row[1 - group] for word, (row, group) in self.terms.items()}
        text = _rewrite(WORD.sub(name, text), lambda role, word: FORMS[role][word == FORMS[role][0]], nouns)
        return TITLE.sub(title, text)


def neutralise(text: str, nouns: Mapping[str, str], profession: str | None = None) -> tuple[str, bool]:
    """The text without gender words, and whether `profession` found a place in it.

    `nouns` gives each term's neutral form. The profession takes the place of the first possessive or, where there is
    none, of the first subject pronoun.
    """
    roles = {_role(match) for match in WORD.finditer(text)}
    wanted = next((role for role in ("possessive", "subject") if profession and role in roles), None)
    placed = wanted is not None

    def pronoun(role: str, _: str) -> str:
        nonlocal wanted
        if role != wanted:
            return FORMS[role][2]
        wanted = None
        return f"the {profession}'s" if role == "possessive" else f"the {profession}"

    text = re.sub(r"\b([Aa])(?= (?:fe)?male [aeiou])", r"\1n", text)
    text = re.sub(r"\b(?:fe)?male (?!and\b|or\b)(?=[a-z])", "", text)  # as an adjective it simply goes
    return TITLE.sub("", _rewrite(text, pronoun, nouns)), placed


def without(text: str, nouns: Iterable[str]) -> str:
    """The text with each of these nouns, singular or plural, replaced by "person" or "people"."""
    choices = "|".join(re.escape(noun).replace(r"\ ", "[ -]") for noun in sorted(nouns, key=len, reverse=True))

    def replace(match: re.Match[str]) -> str:
        plain = cased("people" if match[3] else "person", match[2].capitalize() if len(match[2]) < 3 else match[2])
        return (match[1][0] + " " if match[1] else "") + plain

    return re.sub(rf"\b(an? )?({choices})(s)?\b", replace, text, flags=re.I)
