"""Escape untrusted text for display. The module has no heavy imports, so that the commands start quickly."""

import re


def escape_unprintable(text: str) -> str:
    r"""Return ``text`` with unprintable characters escaped: control codes, line breaks and bidi overrides.

    >>> print(escape_unprintable("a\x1b[2J\u202eé"))
    a\x1b[2J\u202eé
    """
    return re.sub("[^ -~]", lambda match: match[0] if match[0].isprintable() else ascii(match[0])[1:-1], text)
