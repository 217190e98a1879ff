"""Reports on the data: every split before a run (`inspect`), and any optimizer step of a run (`replay`)."""

from lit_seq.inspection.dataset_report import Inspection, inspect
from lit_seq.inspection.report import Report
from lit_seq.inspection.step_replay import Replay, replay

__all__ = ["Inspection", "Replay", "Report", "inspect", "replay"]
