"""`SequenceDataModule` turns files into batches, tested through its public API."""

import gzip
import os
import pickle
import threading
import time
from itertools import islice
from pathlib import Path

import lightning as L
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import create_datamodule, create_tagged_lines, decode_segments, to_comparable, write_corpus

from lit_seq import Buckets, Chars, Label, Mixture, Numbers, Packing, SequenceDataModule, Tags, Text
from lit_seq.augment import CausalLM, MaskTokens, MaskWords, OneOf, RandomizeTokens


def decode_epoch(data, split="train"):
    """Return the tokens of an epoch's examples in file order, with each example's segments concatenated."""
    indexed_segments = [
        segment
        for batch in data.loader(split)
        for segment in zip(
            batch["index"].tolist(),
            batch["meta"]["start"].tolist(),
            decode_segments(data, batch),
            strict=True,
        )
    ]
    examples = {}
    for index, _, tokens in sorted(indexed_segments):
        examples.setdefault(index, []).extend(tokens)
    return list(examples.values())


def get_manifest_mtimes(cache_dir):
    return {path: path.stat().st_mtime_ns for path in cache_dir.rglob("manifest.json")}


@pytest.mark.parametrize(
    ("pattern", "example_count", "token_count", "distinct_count"),
    [
        ("wikitext-2/valid.txt.gz", 2_461, 213_886, 13_776),
        ("tiny-shakespeare/input.txt.gz", 32_777, 202_651, 25_670),
        ("state-of-the-union/*.txt.gz", 233, 1_794_884, 60_471),
    ],
)
def test_epoch_decodes_to_corpus(corpora, pattern, example_count, token_count, distinct_count):
    data = SequenceDataModule(corpora / pattern)
    texts = [gzip.decompress(path.read_bytes()).decode("utf-8-sig") for path in sorted(corpora.glob(pattern))]
    lines = [words for text in texts for line in text.split("\n") if (words := line.split())]
    assert decode_epoch(data) == lines
    vocab = data.vocab("text")
    assert (len(lines), sum(map(len, lines))) == (example_count, token_count)
    assert len(vocab) - len(vocab.special_ids) == distinct_count


def test_vocabulary_larger_than_uint16_round_trips():
    lines = create_tagged_lines([700] * 100)
    assert decode_epoch(SequenceDataModule(write_corpus(lines))) == [line.split() for line in lines]


def test_vocabulary_is_fitted_on_train_split_only():
    data = SequenceDataModule(write_corpus(["b a b"]), write_corpus(["a z"]))
    (batch,) = data.val_dataloader()
    assert batch["text"]["input_ids"].tolist() == [[data.vocab().encode("a"), data.vocab().unk_id]]
    assert "z" not in data.vocab()


def test_cache_is_invalidated_by_file_edit_but_not_by_loading_settings(tmp_path):
    path, cache = write_corpus(["a b", "c"]), tmp_path / "cache"
    SequenceDataModule(path, cache_dir=cache).setup("fit")
    initial_mtimes = get_manifest_mtimes(cache)
    assert initial_mtimes
    SequenceDataModule(path, cache_dir=cache, batching=Packing(8), seed=5, augment=[MaskTokens()]).setup(
        "fit"
    )
    assert get_manifest_mtimes(cache) == initial_mtimes
    stat = path.stat()
    path.write_text("a b\nd\n")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert decode_epoch(SequenceDataModule(path, cache_dir=cache)) == [["a", "b"], ["d"]]


def test_batch_has_expected_tensors_for_each_field_type():
    records = {"text": ["b a b", "a"], "tags": ["X Y X", "Y"], "heads": [[2, 0, 2], [0]], "label": ["p", "q"]}
    fields = {"text": Text(), "tags": Tags(), "heads": Numbers(), "chars": Chars(), "label": Label()}
    data = SequenceDataModule(records, records, fields=fields)
    (batch,) = data.val_dataloader()
    meta = batch.pop("meta")
    assert to_comparable(batch) == {
        "text": {
            "input_ids": (torch.int64, [[4, 3, 4], [3, 1, 1]]),
            "attention_mask": (torch.bool, [[True, True, True], [True, False, False]]),
        },
        "tags": (torch.int64, [[0, 1, 0], [1, -100, -100]]),
        "heads": (torch.int64, [[2, 0, 2], [0, -100, -100]]),
        "chars": (torch.int64, [[[3], [2], [3]], [[2], [1], [1]]]),
        "label": (torch.int64, [0, 1]),
        "index": (torch.int64, [0, 1]),
        "loss_weight": (torch.float32, 1),
    }
    assert (meta["examples"], meta["tokens"], meta["targets"]) == (2, 4, 4)


@pytest.mark.parametrize("batching", [Buckets(12), Packing(6, 12)])
def test_chars_align_with_words_in_mixture(batching):
    corpora = {"a": write_corpus(["one three", "x", "four by"]), "b": write_corpus(["seventeen", "to be or"])}
    data = SequenceDataModule(Mixture(corpora), fields={"text": Text(), "chars": Chars()}, batching=batching)
    for batch in data.train_dataloader():
        mask, chars = batch["text"]["attention_mask"], data.vocab("chars")
        words = ["".join(chars.decode(word[word != chars.pad_id])) for word in batch["chars"][mask]]
        assert words == data.vocab().decode(batch["text"]["input_ids"][mask])


def test_left_padding_is_correct_for_first_and_last_example():
    data = create_datamodule(
        [1, 4, 2, 4, 1], Buckets(None, 2, by_length=False), fields={"text": Text(pad_left=True)}
    )
    masks = [batch["text"]["attention_mask"].int().tolist() for batch in data.val_dataloader()]
    assert masks == [[[0, 0, 0, 1], [1, 1, 1, 1]], [[0, 0, 1, 1], [1, 1, 1, 1]], [[1]]]
    assert decode_epoch(data, "val") == [line.split() for line in create_tagged_lines([1, 4, 2, 4, 1])]


def test_left_padded_position_ids_start_at_model_offset():
    field = Text(tokenizer="FacebookAI/roberta-base", pad_left=True)
    texts = {"text": ["a b", "a"]}
    (batch,) = SequenceDataModule(texts, texts, fields={"text": field}).val_dataloader()
    assert batch["text"]["position_ids"].tolist() == [[2, 3, 4, 5], [2, 2, 3, 4]]


@pytest.mark.parametrize("objective", [CausalLM(), MaskTokens(0.5)])
@pytest.mark.parametrize("batching", [Buckets(40), Packing(20, 40)])
def test_targets_exclude_prompts_and_unknown_tokens(objective, batching):
    answers = [" ".join(["a", f"rare{n}", "b"] * (1 + n % 4)) for n in range(60)]
    records = {"text": ["q " * (1 + n % 3) for n in range(60)], "answer": answers}
    field = Text(answer="answer", min_count=2, bos=True, eos=True)
    data = SequenceDataModule(records, fields={"text": field}, batching=batching, augment=[objective])
    for batch in data.train_dataloader():
        labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
        assert batch["meta"]["targets"] == (labels != -100).sum()
        assert data.vocab().encode("q") not in labels


def test_rows_of_one_token_train_without_nan():
    data = create_datamodule([1] * 8, Buckets(4), augment=[CausalLM()])
    for batch in data.train_dataloader():
        labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
        assert (labels[:, 1:] != -100).any()
        assert (labels.numel(), float(batch["loss_weight"])) == (4, 0)


class RecordingModel(L.LightningModule):
    """A model that records the examples that each hook receives."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.records = {}

    def record_batch(self, hook, batch):
        self.records.setdefault(hook, []).extend(
            (index, "labels" in batch["text"]) for index in batch["index"].tolist()
        )
        return self.weight * batch["loss_weight"]

    def training_step(self, batch):
        return self.record_batch(("train", self.current_epoch), batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.record_batch(("val", dataloader_idx), batch)

    def test_step(self, batch):
        self.record_batch("test", batch)

    def predict_step(self, batch):
        self.record_batch("predict", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_default_trainer_runs_every_stage():
    train, first_val, second_val, test, predict = (
        write_corpus(create_tagged_lines([3] * count)) for count in (9, 1, 2, 4, 5)
    )
    augment = [RandomizeTokens(0.1), MaskTokens()]
    data = SequenceDataModule(
        train, {"one": first_val, "two": second_val}, test, predict, batching=Buckets(6), augment=augment
    )
    model, trainer = RecordingModel(), L.Trainer(max_epochs=2, accelerator="cpu")
    trainer.fit(model, data)
    trainer.test(model, data)
    trainer.predict(model, data)
    example_counts = {("train", 0): 9, ("train", 1): 9, ("val", 0): 1, ("val", 1): 2, "test": 4, "predict": 5}
    assert {hook: set(records) for hook, records in model.records.items()} == {
        hook: {(index, hook != "predict") for index in range(size)} for hook, size in example_counts.items()
    }


@pytest.mark.parametrize("setting", ["fields", "batching", "augment"])
def test_assigning_setting_raises(setting):
    data = create_datamodule([3])
    with pytest.raises(AttributeError, match=setting):
        setattr(data, setting, getattr(data, setting))


@pytest.mark.parametrize(("consumed_count", "remaining_count"), [(0, 12), (2, 10), (3, 10), (6, 6), (8, 4)])
def test_custom_loop_resumes_from_loader_state(consumed_count, remaining_count):
    def create_loader():
        return create_datamodule([2] * 12, Buckets(4)).loader("train", accumulation=2)

    def iterate_two_epochs(batches):
        return (batch for _ in range(2) for batch in batches)

    expected, stopped, resumed = (
        to_comparable(list(iterate_two_epochs(create_loader()))),
        create_loader(),
        create_loader(),
    )
    list(islice(iterate_two_epochs(stopped), consumed_count))
    resumed.load_state_dict(stopped.state_dict())
    assert (
        to_comparable(list(islice(iterate_two_epochs(resumed), remaining_count)))
        == expected[-remaining_count:]
    )


def test_seed_defaults_to_lightning_global_seed():
    assert create_datamodule([1]).seed == 0
    L.seed_everything(11)
    assert (create_datamodule([1]).seed, create_datamodule([1], seed=3).seed) == (11, 3)


def test_hydra_instantiates_datamodule_without_convert_option():
    config = f"""
        _target_: lit_seq.SequenceDataModule
        train: [{write_corpus(["a b"])}]
        fields: {{text: {{_target_: lit_seq.Text, overflow: drop}}}}
        augment:
          noise: {{_target_: lit_seq.augment.RandomizeTokens, ratio: [0.1, 0.2], splits: [train]}}
          mask:
            _target_: lit_seq.augment.OneOf
            transforms: [{{_target_: lit_seq.augment.MaskTokens}}, {{_target_: lit_seq.augment.MaskWords}}]
    """
    data = instantiate(OmegaConf.create(config))
    assert data.fields == {"text": Text(overflow="drop")}
    noise = RandomizeTokens((0.1, 0.2), splits=["train"])
    assert data.augment == {"noise": noise, "mask": OneOf([MaskTokens(), MaskWords()])}
    assert decode_epoch(data) == [["a", "b"]]


def test_pickled_datamodule_contains_no_tokens():
    data = SequenceDataModule(write_corpus(["a b c d e f g h"] * 100_000))
    first = to_comparable(next(iter(data.train_dataloader())))
    pickled = pickle.dumps(data)
    assert len(pickled) < 20_000
    assert to_comparable(next(iter(pickle.loads(pickled).train_dataloader()))) == first


def count_prefetch_threads():
    return sum(thread.name.startswith("lit_seq-prefetch") for thread in threading.enumerate())


def test_deleting_iterator_stops_prefetch_thread():
    batches, initial_count = (
        iter(create_datamodule([4] * 2000, Buckets(4)).train_dataloader()),
        count_prefetch_threads(),
    )
    next(batches)
    time.sleep(0.01)  # a step slow enough to start the prefetch thread
    next(batches)
    assert count_prefetch_threads() == initial_count + 1
    del batches
    assert count_prefetch_threads() == initial_count


@pytest.mark.parametrize("slow_step", [0, 7, 299, 599])
def test_batches_do_not_depend_on_when_prefetching_starts(slow_step, monkeypatch):
    loader, actual, initial_count = (
        create_datamodule([4] * 600, Buckets(4)).train_dataloader(),
        [],
        count_prefetch_threads(),
    )
    monkeypatch.setattr("lit_seq.loading.prefetch.perf_counter", lambda: 9.0 * (len(actual) > slow_step))
    for batch_idx, batch in enumerate(loader):
        assert count_prefetch_threads() == initial_count + (batch_idx > slow_step)
        actual.append(to_comparable(batch))
    assert actual == list(map(to_comparable, loader.batches(0)))


@pytest.mark.parametrize(
    ("content", "name", "error", "message"),
    [
        (None, "absent.txt", FileNotFoundError, r"absent\.txt"),
        (None, "part-*.txt", FileNotFoundError, r"part-\*\.txt"),
        (b" \n\n", "empty.txt", ValueError, r"empty\.txt"),
        (b"fine\ncaf\xe9\n", "latin.txt", ValueError, r"latin\.txt, line 2.*encoding"),
    ],
)
def test_bad_input_names_the_file_and_leaves_no_store(tmp_path, content, name, error, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=message):
        SequenceDataModule(tmp_path / name, cache_dir=tmp_path / "cache").setup("fit")
    assert not get_manifest_mtimes(tmp_path / "cache")
    assert not list(tmp_path.glob("cache/**/*.bin"))


def test_unknown_loader_keyword_raises_type_error_that_names_loader():
    with pytest.raises(TypeError, match=r"\.loader\(\) got an unexpected keyword argument 'rnak'"):
        create_datamodule([1]).loader("train", rnak=0)


def test_missing_split_field_or_rank_raises():
    data = SequenceDataModule(write_corpus(["a"]))
    with pytest.raises(ValueError, match=r"no 'test' split.*Pass `test=`"):
        data.test_dataloader()
    with pytest.raises(KeyError, match="text"):
        data.vocab("txet")
    with pytest.raises(ValueError, match="`rank` must be from 0 to ranks - 1, got 2"):
        data.loader("train", rank=2, ranks=2)


class MaskPredictor(L.LightningModule):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return dataloader_idx, batch["text"]["attention_mask"].tolist()


def predict_masks(data):
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    return trainer.predict(MaskPredictor(), data)


@pytest.mark.filterwarnings("ignore:.*length.*")
def test_empty_named_predict_set_keeps_the_indices_of_the_others():
    Path("empty.txt").touch()
    data = SequenceDataModule(["a b"], predict={"empty": "empty.txt", "full": ["a b"]})
    assert predict_masks(data) == [[], [(1, [[True, True]])]]


@pytest.mark.parametrize(("fields", "expected"), [({}, [False, True]), ({"label": Label()}, [True, False])])
def test_prompts_are_padded_on_the_left_for_generation(fields, expected):
    records = [{"text": text, "answer": "c", "label": "x"} for text in ("a b", "a")]
    data = SequenceDataModule(records, predict=records, fields={"text": Text(answer="answer"), **fields})
    assert predict_masks(data) == [(0, [[True, True], expected])]
    assert next(iter(data.loader("train")))["text"]["attention_mask"][:, 0].all()
