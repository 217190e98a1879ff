"""The base of the sources that select or change the records of one other source."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lit_seq.sources.base import Source


@dataclass(frozen=True, eq=False)
class DelegatingSource(Source):
    """A source with the files of ``source``."""

    source: Source

    def get_files(self) -> list[Path]:
        return self.source.get_files()

    @property
    def names(self) -> list[str]:
        return self.source.names

    def with_cache_dir(self, cache_dir: Path) -> Self:
        return replace(self, source=self.source.with_cache_dir(cache_dir))

    def find_vocab_file(self, column: str) -> Path | None:
        return self.source.find_vocab_file(column)
