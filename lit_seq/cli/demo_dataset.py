"""A small corpus from the standard library, so that a first run needs no download."""

from pydoc_data.topics import topics


def load_python_reference() -> list[dict[str, str]]:
    """Return one record for each distinct paragraph of the language reference that ``help()`` shows."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return [{"text": paragraph} for paragraph in dict.fromkeys(paragraphs) if paragraph]
