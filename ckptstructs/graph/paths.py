"""Paths inside a checkpoint, as users read and write them: `heads/a\\/b/kernel`."""

import re

# Characters that would act on a terminal, or reorder a line, instead of showing.
_UNPRINTABLE = "\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_SPECIAL = re.compile(f"[/\\\\{_UNPRINTABLE}]")
_TOKEN = re.compile(r"\\u([0-9a-f]{4})|\\([/\\])|(.)", re.DOTALL)


def escape(key: str) -> str:
    return key if key.isidentifier() else _SPECIAL.sub(_escape_character, key)


def printable(text: str) -> str:
    return re.sub(f"[{_UNPRINTABLE}]", _escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    character = match[0]
    return f"\\{character}" if character in "/\\" else f"\\u{ord(character):04x}"


def split(path: str) -> list[str]:
    keys = [""]
    for code, escaped, plain in _TOKEN.findall(path):
        if plain == "/":
            keys.append("")
        else:
            keys[-1] += chr(int(code, 16)) if code else escaped or plain
    return keys


def quoted(path: str) -> str:
    """`path` as a Python literal, to paste into an argument."""
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'


def of_key(key: str) -> str:
    """The nearest thing to a path, for a tensor that is known only by its key."""
    return printable(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))
