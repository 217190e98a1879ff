import tracemalloc
from collections import Counter

import pytest
from support import create_datamodule, create_tagged_lines, decode_segments, load_steps

from lit_seq import Label, SequenceDataModule, Text, Windows
from lit_seq.augment import CausalLM


def load_windows(data):
    return sorted(row for batch in data.train_dataloader() for row in decode_segments(data, batch))


def test_stride_one_yields_every_start_within_each_text():
    actual = [" ".join(row) for row in load_windows(create_datamodule([5, 3, 2], Windows(3, stride=1)))]
    assert actual == ["e0.0 e0.1 e0.2", "e0.1 e0.2 e0.3", "e0.2 e0.3 e0.4", "e1.0 e1.1 e1.2", "e2.0 e2.1"]


def test_concatenated_texts_are_separated_by_eos():
    data = create_datamodule([3, 2], Windows(3, concatenate=True), fields={"text": Text(eos=True)})
    (batch,) = data.val_dataloader()
    (eos,) = map(str, data.vocab().decode([data.vocab().eos_id]))
    assert decode_segments(data, batch) == [("e0.0", "e0.1", "e0.2"), (eos, "e1.0", "e1.1"), (eos,)]
    assert (batch["index"].tolist(), batch["meta"]["start"].tolist()) == ([0, 0, 1], [0, 3, 2])


def test_stride_above_length_logs_omitted_tokens(caplog):
    assert load_windows(create_datamodule([9], Windows(2, stride=4))) == [
        ("e0.0", "e0.1"),
        ("e0.4", "e0.5"),
        ("e0.8",),
    ]
    assert "train: 4 tokens omitted" in caplog.messages


@pytest.mark.parametrize("stride", [1, 3, 5])
@pytest.mark.parametrize("concatenate", [False, True])
def test_strided_evaluation_scores_each_token_once(stride, concatenate):
    lengths = [23, 2, 6, 7]
    batching = Windows(8, 24, stride, concatenate=concatenate)
    data = create_datamodule(
        lengths, batching, fields={"text": Text(bos=True, eos=True)}, augment=[CausalLM()]
    )
    label_counts = Counter()
    for step in load_steps(data, "val", ranks=3):
        for batch in step:
            labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"][:, 1:]
            label_counts.update(labels[labels != -100].tolist())
            assert batch["meta"]["targets"] == (labels != -100).sum()
    vocab = data.vocab()
    word_counts = Counter(vocab.encode(" ".join(create_tagged_lines(lengths)).split()))
    assert label_counts == word_counts + Counter({vocab.eos_id: 4, vocab.bos_id: 3 * concatenate})


def test_memory_is_independent_of_window_count():
    def measure_peak_memory(token_count):
        text = {"text": ["a b c d " * (token_count // 4)]}
        data = SequenceDataModule(text, batching=Windows(16, 64, stride=1))
        data.vocab()
        tracemalloc.start()
        try:
            next(data.train_dataloader().batches(0, token_count // 8))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(2_000_000) < 1.2 * measure_peak_memory(200_000)


def test_windows_with_incompatible_fields_raise():
    with pytest.raises(ValueError, match="at most max_length=4 of the field 'text', got 8"):
        create_datamodule([9], Windows(8), fields={"text": Text(max_length=4)}).setup("fit")
    fields = {"text": Text(), "label": Label()}
    records = {"text": ["a b"], "label": ["x"]}
    with pytest.raises(ValueError, match="field 'label' has one value per example"):
        SequenceDataModule(records, fields=fields, batching=Windows(concatenate=True)).setup("fit")
