"""A Griffe extension for the API reference. Markdown would read the ``>>>`` of a doctest as a quotation."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    """Put each doctest in a code fence."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
