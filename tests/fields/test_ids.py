from pathlib import Path

import pytest
from building import fit_fields, read_rows

from lit_seq.build import Builder
from lit_seq.fields import Ids, Tags
from lit_seq.sources import Records


@pytest.mark.parametrize("data", [[{"text": [7, 0, 3]}, {"text": []}], ["7 0  3", " "]])
def test_ids_are_unchanged_and_special_ids_are_appended(data):
    encoders, store = fit_fields({"text": Ids(size=8)}, data)
    encoder = encoders["text"]
    assert (read_rows(store), store.blanks.tolist()) == ([[7, 0, 3]], [1])
    assert (encoder.role, encoder.pad, encoder.vocab.mask_id, len(encoder.vocab)) == ("text", 8, 9, 10)
    assert encoder.decode([7, 0, 8]) == [7, 0]


def test_special_ids_inside_range_add_no_ids():
    fields = {"text": Ids(size=8, pad=0, mask=5, special_ids=[2]), "tags": Tags()}
    encoders, store = fit_fields(fields, [{"text": [7, 2], "tags": "b a"}])
    assert (encoders["text"].special_ids, len(encoders["text"].vocab)) == ((0, 2, 5), 8)
    assert read_rows(store, "tags") == [[1, 0]]


@pytest.mark.parametrize("invalid_id", [8, -1, 1.5])
def test_out_of_range_id_raises_with_line(invalid_id):
    with pytest.raises(ValueError, match=f"line 2: .* ids must be from 0 to 7, got {invalid_id}"):
        fit_fields({"text": Ids(size=8)}, [{"text": [1]}, {"text": [2, invalid_id]}])


def test_vocab_file_defines_range_and_tokens():
    Path("dict.txt").write_text("the 9\ncat 3\n")
    encoders, store = fit_fields({"text": Ids(vocab="dict.txt")}, [{"text": [4, 5, 2]}])
    assert (encoders["text"].pad, encoders["text"].decode(read_rows(store))) == (1, ["the cat"])


def test_binarized_data_uses_its_dictionary_and_mismatch_raises():
    class Binarized(Records):
        def find_vocab_file(self, column):
            return Path(f"dict{len(self.data)}.txt")

    Path("dict1.txt").write_text("the 9\ncat 3\n")
    Path("dict2.txt").write_text("cat 9\nthe 3\n")
    builder = Builder({"text": Ids()})
    encoders, _ = builder.fit([Binarized([{"text": [4]}])])
    assert encoders["text"].decode([4]) == "the"
    with pytest.raises(ValueError, match=r"dict2\.txt differs from the dictionary of the field 'text'"):
        builder.encode(Binarized([{"text": [4]}] * 2), encoders)


def test_tokenizer_defines_range_and_adds_no_special_tokens(load_tokenizer):
    encoders, store = fit_fields(
        {"text": Ids(tokenizer=load_tokenizer("google-bert/bert-base-uncased"))}, [{"text": [1996]}]
    )
    assert (read_rows(store), encoders["text"].decode([1996, 0]), encoders["text"].prefix) == (
        [[1996]],
        "the",
        (),
    )


def test_missing_range_or_out_of_range_pad_raises():
    with pytest.raises(ValueError, match="needs the range of its ids"):
        fit_fields({"text": Ids()}, [{"text": [1]}])
    with pytest.raises(ValueError, match="`pad` must be from 0 to size - 1, got 8"):
        Ids(size=8, pad=8)


def test_megatron_ids_are_read_unchanged(corpora):
    path = corpora / "megatron-indexed/ag_news_prompt_targets_document.idx"
    _, store = fit_fields({"text": Ids(size=200_000)}, path)
    assert (len(store), len(store.columns["text"].values), read_rows(store)[0]) == (100, 244, [126148, 2])
