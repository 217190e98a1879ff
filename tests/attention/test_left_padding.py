"""Left padding gives the unpadded loss and gradients with any model, or raises."""

import pytest
import transformers
from attention.architectures import create_model, is_decoder
from attention.packed_runs import (
    VOCAB_SIZE,
    assert_close,
    compute_loss_and_gradients,
    compute_unpacked,
    create_data,
)

from lit_seq import Buckets, Ids, SequenceDataModule, Text

FIELDS = {"text": Ids(size=VOCAB_SIZE, pad=1, mask=2, special_ids=[0], pad_left=True)}


@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2", "mistral"])
def test_left_padded_loss_and_gradients_equal_unpadded(name):
    model, causal = create_model(name, VOCAB_SIZE), is_decoder(name)
    actual = compute_loss_and_gradients(model, create_data(Buckets(None, 9), causal, fields=FIELDS))
    assert_close(actual, compute_unpacked(model, causal))


@pytest.mark.parametrize("fields", [FIELDS, {"text": Text(answer="answer")}], ids=["pad_left", "prompts"])
def test_model_that_numbers_its_columns_raises_only_for_a_padded_batch(fields):
    texts = [[3, 4, 5], [6]] if fields is FIELDS else ["a b c", "d"]
    records, model = {"text": texts, "answer": ["e", "f"]}, create_model("bart", VOCAB_SIZE)

    def load_batches(row_count):
        data = SequenceDataModule(records, predict=records, fields=fields, batching=Buckets(None, row_count))
        data.configure_for_model(model)
        return list(data.iterate_batches("predict"))

    assert len(load_batches(1)) == 2
    with pytest.raises(ValueError, match="'text' is padded on the left, which changes the outputs"):
        load_batches(2)


def test_position_ids_for_a_pooling_head_are_unchanged():
    data = create_data(Buckets(None, 9), fields=FIELDS, augment=[])
    data.configure_for_model(
        create_model("llama", VOCAB_SIZE, auto=transformers.AutoModelForSequenceClassification)
    )
    assert next(data.iterate_batches("val"))["text"]["position_ids"].min() == 0
