"""Each example reaches its result on a real corpus, with the command in docs/examples.md."""

from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture
def treebank(corpora):
    return [corpora / f"ud-english-ewt/en_ewt-ud-{split}.conllu.gz" for split in ("dev", "test")]


def test_masked_lm_lowers_validation_loss(run_example, corpora):
    initial_loss, final_loss = run_example("masked_lm", corpora / "wikitext-2/valid.txt.gz")
    assert final_loss < initial_loss


def test_packed_finetuning_matches_unpacked_loss_and_lowers_it(run_example, corpora):
    losses = run_example("packed_finetuning", corpora / "gsm8k/train.jsonl.gz")
    assert losses["packed"] == pytest.approx(losses["unpacked"], rel=1e-5)
    assert losses["trained"] < losses["packed"]


def test_tagger_reaches_target_accuracy(run_example, treebank):
    assert run_example("tagger", *treebank)["upos"] > 0.85


def test_parser_reaches_target_attachment_score(run_example, treebank):
    assert min(run_example("dependency_parser", *treebank).values()) > 0.6


def test_classifier_reaches_target_accuracy_with_equal_weights_on_two_ranks(
    run_example, launch_example, corpora
):
    files = corpora / "banking77/train.csv", corpora / "banking77/test.csv"
    command = "intent_classifier", "train", *files, "--accelerator", "cpu"
    accuracy = run_example(*command, "--out", "one")["accuracy"]
    assert accuracy > 0.8
    assert str(accuracy)[:6] in launch_example(*command, "--out", "two", "--devices", 2)
    one_rank, two_ranks = (
        torch.load(f"{output_dir}/best.ckpt")["state_dict"] for output_dir in ("one", "two")
    )
    torch.testing.assert_close(one_rank, two_ranks, rtol=0, atol=0)


@pytest.mark.parametrize(
    "files",
    [
        ("tatoeba/tatoeba.deu-eng.deu", "tatoeba/tatoeba.deu-eng.eng"),
        ("ntrex/newstest2019-ref.fra.txt", "ntrex/newstest2019-src.eng.txt"),
    ],
    ids=["tatoeba", "ntrex"],
)
def test_translation_memorizes_training_pairs(run_example, corpora, files):
    for name, file in zip(("source.txt", "target.txt"), files, strict=True):
        Path(name).write_bytes(b"".join((corpora / file).read_bytes().splitlines(keepends=True)[:200]))
    run_example("translation", "source.txt", "target.txt", "--out", "out.txt")
    lines = (Path(name).read_bytes().splitlines() for name in ("out.txt", "target.txt"))
    assert sum(actual == expected for actual, expected in zip(*lines, strict=True)) >= 195


def test_protein_lm_beats_unigram_baseline(run_example, corpora):
    losses = run_example("protein_lm", corpora / "ecoli-proteome/UP000000625_83333.fasta.gz")
    assert losses["loss"] < losses["unigram_loss"]
