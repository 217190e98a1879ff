"""Each example learns a synthetic task in seconds, with no corpus and no download."""

import csv
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from support import write_corpus


@pytest.fixture
def rng():
    return random.Random(0)


def sample_stem(rng):
    return "".join(rng.choices("bdfgkmpt", k=rng.randint(3, 5)))


def sample_sentence(rng, min_length=3, max_length=9):
    return " ".join(sample_stem(rng) for _ in range(rng.randint(min_length, max_length)))


def write_treebank(rng, name, sentence_count):
    """Write sentences of the form ADJ* NOUN VERB ADJ* NOUN PUNCT. Only a word's suffix determines its tag."""
    suffixes = {"ADJ": "ous", "NOUN": "ion", "VERB": "ize"}
    with Path(name).open("w") as file:
        for _ in range(sentence_count):
            left_count, right_count = rng.randint(0, 3), rng.randint(0, 3)
            verb_index = left_count + 2
            words = [("ADJ", verb_index - 1)] * left_count + [("NOUN", verb_index), ("VERB", 0)]
            words += [("ADJ", verb_index + right_count + 1)] * right_count + [
                ("NOUN", verb_index),
                ("PUNCT", verb_index),
            ]
            for index, (tag, head) in enumerate(words, 1):
                form = "." if tag == "PUNCT" else sample_stem(rng) + suffixes[tag]
                print(index, form, "_", tag, "_", "_", head, "dep", "_", "_", sep="\t", file=file)
            print(file=file)
    return name


def test_masked_lm_lowers_the_validation_loss(run_example, rng):
    transformers = pytest.importorskip("transformers")
    letters = [prefix + letter for prefix in ("", "##") for letter in "bdfgkmpt"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(
        "tiny"
    )
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=200, dim=32, hidden_dim=32, n_layers=1, n_heads=2)
    transformers.DistilBertForMaskedLM(config).save_pretrained("tiny")
    corpus = write_corpus(sample_sentence(rng) for _ in range(300))

    initial_loss, final_loss = run_example("masked_lm", corpus, "--model", "tiny", "--val", 0.2)
    assert final_loss < initial_loss - 0.02


def test_packed_finetuning_starts_from_the_unpacked_loss_and_generates(run_example, rng, capsys):
    transformers = pytest.importorskip("transformers")
    tokens = ["<|endoftext|>", "Ġ", "Ċ", *"bdfgkmpt"]
    vocab = {token: index for index, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained("tiny")
    torch.manual_seed(0)
    # Large weights make attention matter, so that a leak between examples would change the loss.
    config = transformers.GPT2Config(
        vocab_size=len(tokens),
        n_embd=32,
        n_layer=1,
        n_head=2,
        initializer_range=0.5,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    records = ({"question": sample_sentence(rng, 1, 4), "answer": sample_stem(rng)} for _ in range(200))
    Path("train.jsonl").write_text("\n".join(map(json.dumps, records)))

    options = "--model", "tiny", "--val", 0.2, "--length", 128, "--max-new-tokens", 4
    losses = run_example("packed_finetuning", "train.jsonl", *options, "--ask", "bdf gkm", "pt")
    assert losses["packed"] == pytest.approx(losses["unpacked"], rel=1e-5)
    assert losses["trained"] < losses["packed"] - 0.1
    assert {"bdf gkm", "pt"} <= set(capsys.readouterr().out.splitlines())


def test_tagger_tags_unseen_words_by_their_characters(run_example, rng):
    files = write_treebank(rng, "train.conllu", 300), write_treebank(rng, "test.conllu", 50)
    assert run_example("tagger", *files, "--epochs", 4)["upos"] > 0.99


def test_parser_learns_a_grammar_and_can_exclude_punctuation(run_example, rng):
    files = write_treebank(rng, "train.conllu", 300), write_treebank(rng, "test.conllu", 50)
    # All test punctuation gets a head that training never has, so only the score without it is high.
    rows = [line.split("\t") for line in Path("test.conllu").read_text().splitlines()]
    for row in rows:
        if "PUNCT" in row:
            row[6] = "1"
    Path("test.conllu").write_text("".join("\t".join(row) + "\n" for row in rows))

    scores = run_example("dependency_parser", *files, "--epochs", 8)
    assert scores["uas_without_punctuation"] > 0.97
    assert 0.8 < scores["uas"] < 0.9


@pytest.mark.slow
def test_classifier_has_equal_weights_on_two_ranks_and_serves_without_its_corpus(
    run_example, launch_example, rng
):
    keywords = {"card": "card_arrival", "refund": "request_refund", "exchange": "exchange_rate"}
    for name, row_count in {"train.csv": 500, "test.csv": 61}.items():
        with Path(name).open("w", newline="") as file:
            rows = (
                (f"{sample_sentence(rng)}, {word}", keywords[word])
                for word in rng.choices([*keywords], k=row_count)
            )
            csv.writer(file).writerows([("text", "category"), *rows])
    command = "intent_classifier", "train", "train.csv", "test.csv", "--accelerator", "cpu", "--epochs", 2

    assert run_example(*command, "--out", "one")["accuracy"] > 0.95
    launch_example(*command, "--out", "two", "--devices", 2)
    one_rank, two_ranks = (torch.load(f"{output_dir}/best.ckpt") for output_dir in ("one", "two"))
    assert two_ranks["lit_seq"]["progress"]["world_size"] == 2
    torch.testing.assert_close(one_rank["state_dict"], two_ranks["state_dict"], rtol=0, atol=0)

    Path("train.csv").unlink()
    shutil.rmtree(os.environ["LIT_SEQ_CACHE"])
    categories = run_example(
        "intent_classifier", "serve", "two/best.ckpt", "bdf gkm ptb, REFUND", "kmp, card"
    )
    assert categories == ["request_refund", "card_arrival"]


def test_translation_writes_predictions_in_input_order(run_example, rng):
    pytest.importorskip("transformers")
    sources, targets = ([sample_sentence(rng, 1, 6) for _ in range(12)] for _ in range(2))
    files = (
        write_corpus(sources),
        write_corpus(targets),
        "--translate",
        write_corpus([*sources[:5:-1], "", *sources[5::-1]]),
    )

    run_example("translation", *files, "--out", "out.txt", "--epochs", 60)
    assert Path("out.txt").read_text().splitlines() == [*targets[:5:-1], "", *targets[5::-1]]


@pytest.mark.parametrize(("repeat_count", "min_gain", "max_gain"), [(1, -0.1, 0.02), (8, 0.3, 2.86)])
def test_protein_lm_beats_the_unigram_loss_only_if_context_is_informative(
    run_example, rng, repeat_count, min_gain, max_gain
):
    with Path("proteins.fasta").open("w") as file:
        for index in range(400):
            residues = rng.choices(
                "ACDEFGHIKLMNPQRSTVWY", [3, 1] * 10, k=rng.randint(40, 160) // repeat_count
            )
            print(f">p{index}", "".join(residue * repeat_count for residue in residues), sep="\n", file=file)

    losses = run_example("protein_lm", "proteins.fasta", "--crop", 64, "--epochs", 12)
    assert losses["unigram_loss"] == pytest.approx(2.86, abs=0.1)  # the entropy of those weights
    assert min_gain < losses["unigram_loss"] - losses["loss"] < max_gain
