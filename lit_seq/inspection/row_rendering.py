"""Convert decoded segments to report elements, with each token styled by its mark."""

from collections.abc import Iterable, Iterator

from lit_seq.inspection.decoded_rows import DecodedField, DecodedSegment, Mark
from lit_seq.inspection.elements import Excerpt, Paragraph, Span, format_count

_ARROW_MARKS: dict[Mark, str] = {"masked": "mask", "replaced": "replacement", "kept": "unchanged target"}
_OTHER_MARKS: dict[Mark, str] = {"target": "target", "unknown": "unknown", "special": "special"}


def build_excerpt(segment: DecodedSegment, *, prefix: str = "", show_corpus: bool = False) -> Excerpt:
    """Return ``segment`` with a caption: ``prefix``, its location and, if ``show_corpus``, its corpus."""
    caption = [f"{segment.origin} to {segment.end}" if segment.end else str(segment.origin)]
    caption += [f"from token {segment.start:,}"] * (segment.start > 0)
    caption += [f"corpus {segment.corpus}"] * show_corpus
    entries: list[tuple[str, list[Span]]] = []
    for name, field in segment.texts.items():
        entries.append((name, list(_build_spans(field))))
        if field.swapped_from:
            entries.append(("swapped from", [(str(field.swapped_from), "secondary")]))
        if field.answer is not None:
            entries.append(("labels", [(" ".join(field.answer), "target")]))
        if field.text is not None:
            entries.append(("stored", [(field.text + " …" * (field.omitted > 0), "secondary")]))
    entries += [(name, [(value, "plain")]) for name, value in segment.values.items()]
    return Excerpt(prefix + ", ".join(caption), entries)


def build_legend(segments: Iterable[DecodedSegment]) -> Iterator[Paragraph]:
    """Yield a paragraph that explains the marks in ``segments``, unless all tokens are plain."""
    used_marks = {mark for segment in segments for field in segment.texts.values() for mark in field.marks}
    spans: list[Span] = [("Marks:", "secondary")]
    for mark, description in (_ARROW_MARKS | _OTHER_MARKS).items():
        if mark in used_marks:
            spans += [("  ", "plain"), ("stored→" * (mark in _ARROW_MARKS) + description, mark)]
    if len(spans) > 1:
        yield Paragraph(spans)


def _build_spans(field: DecodedField) -> Iterator[Span]:
    for index, (token, stored, mark) in enumerate(zip(field.tokens, field.stored, field.marks, strict=True)):
        if index and not field.joined:
            yield " ", "plain"
        # The arrow identifies a mask in output without color, such as a log file.
        yield f"{stored}→{token}" if mark in _ARROW_MARKS else token, mark
        for tags in field.tags.values():
            if tags[index] is not None:
                yield f"/{tags[index]}", "secondary"
    if field.omitted:
        yield f" … {format_count(field.omitted, 'more token')}", "secondary"
