"""What the driver knows of a source after the first pass of a build."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lit_seq.preprocessing.id_assignment import PendingPart
from lit_seq.preprocessing.snapshot import SourceSnapshot
from lit_seq.preprocessing.task_results import TaskResult
from lit_seq.store.index import StorePart
from lit_seq.store.shard import Shard


@dataclass(frozen=True, eq=False)
class EncodedPart(PendingPart):
    """The shards of a `PartBuffer`, with the position of its partition in the source."""

    location: StorePart
    pending: Shard
    file_names: Sequence[str]


@dataclass(frozen=True, eq=False)
class MergedTables(PendingPart):
    """The ``shard`` of a `MergeTask`."""

    shard: Shard


@dataclass
class EncodedSource:
    """The ``parts`` of a source after the first pass, and the ``results`` of the tasks that wrote them.

    Attributes:
        filtered_count: The number of records that `Source.filter` dropped.
        merged: The result of a `MergeTask` for each part that has one, and the part's index in its input.
    """

    snapshot: SourceSnapshot
    parts: list[EncodedPart] = field(default_factory=list)
    results: list[TaskResult] = field(default_factory=list)
    filtered_count: int = 0
    merged: dict[EncodedPart, tuple[MergedTables, int]] = field(default_factory=dict)

    @property
    def tables(self) -> list[PendingPart]:
        """What has the token tables of all ``parts``, each once and in order."""
        return list(
            dict.fromkeys(self.merged[part][0] if part in self.merged else part for part in self.parts)
        )

    def group_parts(self, max_bytes: int) -> list[list[EncodedPart]]:
        """Return runs of ``parts`` whose pending shards have at most ``max_bytes``, or else single parts."""
        groups: list[list[EncodedPart]] = []
        byte_count = 0
        for part in self.parts:
            byte_count += part.pending.size
            if not groups or byte_count > max_bytes:
                groups.append([])
                byte_count = part.pending.size
            groups[-1].append(part)
        return groups
