"""``lit-seq prepare``: build every split before a run, for example on a machine without a GPU.

Importing torch and Lightning takes longer than building most corpora, so the usual settings need neither.
"""

from collections.abc import Mapping
from typing import get_args

from omegaconf import DictConfig, OmegaConf

from lit_seq.build import Builder
from lit_seq.cli.config import instantiate_value
from lit_seq.cli.config_validation import validate_config
from lit_seq.core.types import Split
from lit_seq.fields import FieldEncoders
from lit_seq.preprocessing.cache import STORES_DIR
from lit_seq.split_sources import resolve_splits
from lit_seq.store import Store
from lit_seq.store.remote import RemoteStorage

_SPLITS: tuple[Split, ...] = get_args(Split.__value__)
_BUILDER_KEYS = ("cache_dir", "local_cache_size", "executor")
_USUAL_KEYS = {
    *("fields", "split_seed", *_SPLITS, *_BUILDER_KEYS),
    # These do not affect the stores.
    *("_target_", "_convert_", "seed", "batching", "augment", "loss_unit", "callbacks", "allow_changes"),
    *("phases", "skip_steps"),
}

type _Stores = Mapping[Split, Mapping[str, Store]]


def run_command(config: DictConfig) -> None:
    """Build ``config.data``, and print the vocabulary sizes and each store's size and path."""
    encoders, stores = (
        _build_with_datamodule(config) if _needs_datamodule(config.data) else _build(config.data)
    )
    for name, encoder in encoders.items():
        if (vocab := encoder.vocab) is not None:
            print(f"field {name}: {len(vocab):,} ids, {len(vocab.special_ids)} of them special")
    text_fields = [name for name, encoder in encoders.items() if encoder.role == "text"]
    for split, corpora in stores.items():
        for corpus, store in corpora.items():
            num_tokens = sum(len(store.columns[name].values) for name in text_fields if name in store.columns)
            label = split if corpus == split else f"{split}/{corpus}"
            print(f"{label}: {len(store):,} examples, {num_tokens:,} tokens, in {_get_location(store)}")


def _get_location(store: Store) -> object:
    if isinstance(store.storage, RemoteStorage):
        return store.storage.root / STORES_DIR / store.key
    return store.path


def _needs_datamodule(data: DictConfig) -> bool:
    """Return whether more than the fields and the splits may determine the stores."""
    is_usual = data._target_ == "lit_seq.SequenceDataModule" and set(data) <= _USUAL_KEYS
    # A transform that reads word ids adds them to the stores.
    reads_word_ids = "MaskWords" in OmegaConf.to_yaml(data.get("augment") or {}, resolve=True)
    return reads_word_ids or not is_usual or data.train is None or not data.get("fields")


def _build(data: DictConfig) -> tuple[FieldEncoders, _Stores]:
    options = {key: data[key] for key in _BUILDER_KEYS if key in data}
    builder = Builder(instantiate_value(data.fields), **options)
    columns = [column for name, field in builder.fields.items() for column in field.get_columns(name)]
    arguments = {split: instantiate_value(data.get(split)) for split in _SPLITS}
    sources = resolve_splits(arguments, columns, builder.cache_dir, data.get("split_seed", 0))
    sources = {split: dict(builder.resolve_corpora(corpora)) for split, corpora in sources.items()}
    for corpora in sources.values():  # report a missing validation file before building the training split
        for source in corpora.values():
            source.get_files()
    encoders, train_stores = builder.fit(list(sources["train"].values()))
    return encoders, {
        split: dict(zip(corpora, train_stores, strict=True))
        if split == "train"
        else {
            name: builder.encode(each, encoders, predict=split == "predict") for name, each in corpora.items()
        }
        for split, corpora in sources.items()
    }


def _build_with_datamodule(config: DictConfig) -> tuple[FieldEncoders, _Stores]:
    from lit_seq.cli.data import create_datamodule

    validate_config(config, "lit_seq", ["data"])
    data = create_datamodule(config)
    data.prepare_data()
    return data.pipeline.encoders, {split: data.pipeline.get_stores(split) for split in data.pipeline.sources}
