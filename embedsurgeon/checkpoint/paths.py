"""Takes the author's local paths out of a config, and leaves what only resembles one."""

import re
from typing import Any

# Values that are text for the model, where "/think" or "./" is a token.
TEXT_KEY = re.compile(r"_tokens?$|^(added_tokens_decoder|stop_strings|response_schema|response_template)$")
NAME_KEYS = ("_name_or_path", "name_or_path")
FILE_KEYS = ("_file", "_path", "_dir")
STAND_IN = "<path>"

_ROOT = r"""(?:
      file:[/\\]+                               # file:///home
    | [A-Za-z]:(?:\\+|/)                        # C:\Users
    | \\\\(?:[?.]\\|[\w.$-]{2,}\\+)             # \\server\share
    | (?:~[\w.-]* | \.\.? | \$\{?HOME\}? | %\w+%) [/\\]+
    | /+[\w.@-]+(?:\ [\w.-]+)*/+                # /home/
    | /(?=[\w-]+\.[A-Za-z])                     # /notes.txt
    )(?=[\w.@$~{-])"""
_CHARACTER = r"""[^\s"'`<>|,;)\]]"""
_AFTER_SPACE = rf"\ \w[\w.-]*[/\\]{_CHARACTER}*"  # the second word of "John Smith/data"
WHOLE = re.compile(rf"{_ROOT} | /\w[\w.-]+/?$", re.VERBOSE)
INSIDE = re.compile(
    rf"(?P<url> \b(?!file:)[a-z][a-z0-9+]{{1,15}}://\S+ ) | (?<![\w/\\<.~*+-]) {_ROOT}{_CHARACTER}*(?:{_AFTER_SPACE})*",
    re.VERBOSE,
)


def without_paths(value: Any, local: bool, key: str = "") -> Any:
    """A copy of a JSON value. In a `local` folder's config, a relative path may be private too."""
    if TEXT_KEY.search(key):
        return value
    if isinstance(value, dict):
        return {k: without_paths(v, local, str(k)) for k, v in value.items() if _text(str(k)) == str(k)}
    if isinstance(value, list):
        return [without_paths(item, local, key) for item in value]
    if not isinstance(value, str):
        return value
    if key in NAME_KEYS and (local or WHOLE.match(value)):
        return ""
    relative = local and re.fullmatch(r"[\w.-]+([/\\][\w.-]+){2,}", value)  # a Hub id has one slash
    if key.endswith(FILE_KEYS) and (relative or WHOLE.match(value)):
        return None
    return _text(value)


def _text(text: str) -> str:
    if WHOLE.match(text):
        code = re.search(r"--(\w+\.\w+)$", text)  # auto_map's "folder--module.Class"; the module is copied
        return code[1] if code else ""
    if "{{" in text or "{%" in text:  # a template, whose every character reaches the model
        return text
    return INSIDE.sub(lambda found: found["url"] or STAND_IN, text)
