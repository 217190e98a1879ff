"""The directory of a run: the same for a restarted job, also after an upgrade, and distinct for any other."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lit_seq.checkpoint import load_checkpoint
from lit_seq.cli.run_settings import (
    RunSettings,
    collect_defaults,
    find_changed_keys,
    flatten_settings,
    hash_settings,
)
from lit_seq.core.remote_path import (
    AnyPath,
    check_no_credentials,
    get_modification_time,
    parse_path,
    write_atomically,
)
from lit_seq.core.urls import redact

_CHECKPOINT_KEY = "lit_seq_run"
_CONFIG_FILE = "config.yaml"
_SETTINGS_FILE = "initial_settings.json"
_CONTINUABLE_SETTINGS = ("train", "batching", "phases")


class RunDirectory(Callback):
    """Locate the directory of the run that a config describes, and store the settings in its checkpoints.

    Args:
        config: The composed config, before ``run_dir`` is filled in.
        sweep: The job's number and swept values, which distinguish jobs of a sweep with equal settings.

    Attributes:
        path: The local or remote directory. It may not exist yet.
    """

    def __init__(self, config: DictConfig, sweep: Sequence[str] = ()) -> None:
        self._config, self._resume, self._sweep = config, config.resume, sweep
        if not isinstance(self._resume, str | None) and self._resume is not False:
            raise ValueError(f"`resume` must be auto, null or a checkpoint's path, got {self._resume!r}.")
        self._settings = flatten_settings(OmegaConf.to_container(config, resolve=True))
        self._defaults = collect_defaults(self._settings)
        self._run_dir = config.run_dir
        for key in ("run_dir", "root_dir", "resume"):
            check_no_credentials(key, config[key])
        if config.run_dir is None or sweep:
            self.path = self._find_directory(parse_path(str(config.run_dir or config.root_dir)))
        else:
            self.path = parse_path(str(config.run_dir))

    def find_checkpoint(self, last_path: AnyPath) -> AnyPath | None:
        """Return the checkpoint to resume from, or None to start at step 0.

        Args:
            last_path: The path at which the run saves its most recent checkpoint.

        Raises:
            FileNotFoundError: ``resume`` names a file that does not exist.
            ValueError: The directory contains a run with other settings.
        """
        if not self._resume:
            return None
        if self._resume != "auto":
            if not (path := parse_path(self._resume)).exists():
                raise FileNotFoundError(f"`resume` must be auto, null or a valid path, got {self._resume}.")
            return path
        # Lightning saves the others when SLURM preempts the job.
        candidates = [path for path in (last_path, *self.path.glob("hpc_ckpt_*.ckpt")) if path.exists()]
        if not candidates:
            return None
        newest = max(candidates, key=get_modification_time)
        self._check_settings(newest)
        return newest

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (first_step := trainer.strategy.broadcast(trainer.global_step)) != trainer.global_step:
            raise ValueError(
                f"Rank 0 starts at step {first_step}, but rank {trainer.global_rank} at "
                f"{trainer.global_step}: they see different files in {self.path}. Set `root_dir` to a "
                "directory that all nodes share."
            )
        if trainer.is_global_zero:
            self.save_initial_settings()
            write_atomically(self.path / _CONFIG_FILE, redact(OmegaConf.to_yaml(self._config)).encode())

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_CHECKPOINT_KEY] = self._settings

    def save_initial_settings(self) -> None:
        """Store the settings that the directory is named after. Call this before `config.yaml` changes."""
        settings = self._read_initial_settings(self.path) or self._settings
        write_atomically(self.path / _SETTINGS_FILE, json.dumps(settings, indent=2).encode())

    def _find_directory(self, parent: AnyPath) -> AnyPath:
        """Return the run's existing directory, which an earlier release may have named, or a new one."""
        path = parent / hash_settings(self._settings, self._sweep)
        if path.exists():
            return path
        candidates: list[AnyPath] = sorted(parent.glob("[0-9a-f]" * len(path.name)), key=str)
        for candidate in candidates:
            saved = self._read_initial_settings(candidate)
            # Only the name records the position in a sweep.
            if saved and hash_settings(saved, self._sweep) == candidate.name and self._is_same_run(saved):
                return candidate
        return self._find_continued_run(candidates) or path

    def _find_continued_run(self, candidates: Sequence[AnyPath]) -> AnyPath | None:
        """Return the run whose latest settings differ only by changes that a resumed run may make.

        Raises:
            ValueError: Several runs qualify.
        """
        if self._sweep or not self._resume:
            return None
        allowed = OmegaConf.select(self._config, "data.allow_changes") or ()
        names = {"skip_steps", *(name for name in _CONTINUABLE_SETTINGS if name in allowed)}
        changed_keys = {
            candidate: find_changed_keys(saved, self._settings, self._defaults)
            for candidate in candidates
            if (saved := self._read_latest_settings(candidate))
            and hash_settings(self._read_initial_settings(candidate) or {}, ()) == candidate.name
        }
        matches = [path for path, keys in changed_keys.items() if not keys] or [
            path
            for path, keys in changed_keys.items()
            if all(any(f"{key}.".startswith(f"data.{name}.") for name in names) for key in keys)
        ]
        if len(matches) > 1:
            raise ValueError(
                f"`run_dir` must name the run to continue, because these differ only in {sorted(names)}: "
                f"{', '.join(map(str, matches))}. To start a new run, pass resume=null."
            )
        return matches[0] if matches else None

    def _is_same_run(self, saved: RunSettings) -> bool:
        return not find_changed_keys(saved, self._settings, self._defaults)

    def _read_initial_settings(self, directory: AnyPath) -> RunSettings | None:
        with suppress(OSError, ValueError):
            settings: RunSettings = json.loads((directory / _SETTINGS_FILE).read_bytes())
            return settings
        return self._read_latest_settings(directory)  # release 0.1 wrote only the config

    def _read_latest_settings(self, directory: AnyPath) -> RunSettings | None:
        with suppress(OSError, ValueError, YAMLError, OmegaConfBaseException):
            saved = OmegaConf.create((directory / _CONFIG_FILE).read_bytes().decode())
            config = OmegaConf.merge(saved, {"run_dir": self._run_dir})
            return flatten_settings(OmegaConf.to_container(config, resolve=True))
        return None

    def _check_settings(self, checkpoint: AnyPath) -> None:
        saved = load_checkpoint(checkpoint, tensors=False).get(_CHECKPOINT_KEY, {})
        differences = [
            f"{key} was {saved.get(key)!r} and is {self._settings.get(key)!r}"
            for key in find_changed_keys(saved, self._settings, self._defaults)
            # The DataModule checks its own settings by content, so that files may move.
            if key.partition(".")[0] not in ("data", "seed")
        ]
        if differences:
            raise ValueError(
                f"{self.path} contains another run: {'; '.join(differences)}. Choose another `run_dir`, or "
                f"resume it explicitly with resume={checkpoint}."
            )
