import pytest

from lit_seq import SequenceDataModule, Text

pytestmark = pytest.mark.slow


def test_answer_span_contains_the_words_of_the_answer(load_example):
    example = load_example("extractive_qa")
    records = list(example.generate_records(50))
    data = SequenceDataModule(records, fields={"context": Text(), "answers": example.AnswerSpan()})
    answers = {
        int(index): data.decode(ids[first : last + 1], "context")
        for batch in data.loader("train")
        for index, ids, (first, last) in zip(
            batch["index"], batch["context"]["input_ids"], batch["answers"], strict=True
        )
    }
    assert answers == {index: record["answers"]["text"][0] + "." for index, record in enumerate(records)}


def test_model_reaches_target_exact_match(run_example):
    assert run_example("extractive_qa")["exact_match"] > 0.9
