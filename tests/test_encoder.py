"""`Encoder` serves from a checkpoint, without the corpus or the cache."""

import shutil
import subprocess
import sys

import lightning as L
import numpy as np
import pytest
import torch
import transformers
from support import to_comparable, write_corpus

from lit_seq import Encoder, Label, SequenceDataModule, Text
from lit_seq.augment import CausalLM


class DummyModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def create_encoder(tmp_path):
    """Return a function that trains on a DataModule, deletes its cache, and returns an `Encoder`."""

    def create_encoder(data):
        trainer = L.Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(DummyModel(), data)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        shutil.rmtree(data.pipeline.builder.cache_dir)
        return Encoder.from_checkpoint(tmp_path / "run.ckpt")

    return create_encoder


@pytest.mark.parametrize("tokenizer", [None, "chars", "bytes", "bpe", "distilbert/distilgpt2"])
def test_encoding_matches_predict_split_and_decodes_to_input(create_encoder, tokenizer):
    texts = ["the cat sat", "a cat", "the mat sat there"]
    field = Text(tokenizer=tokenizer, eos=True, pad_left=True)
    data = SequenceDataModule(write_corpus(texts), predict=write_corpus(texts), fields={"text": field})
    (expected,) = data.predict_dataloader()
    order = expected["index"].argsort()
    encoder = create_encoder(data)
    batch = encoder(texts)
    assert to_comparable(batch["text"]) == to_comparable(
        {key: value[order] for key, value in expected["text"].items()}
    )
    assert encoder.decode(batch["text"]["input_ids"]) == texts


def test_labels_are_optional_and_empty_records_keep_their_row(create_encoder):
    records = [{"text": "good film", "label": "yes"}, {"text": "bad", "label": "no"}]
    encoder = create_encoder(SequenceDataModule(records, fields={"text": Text(), "label": Label()}))
    batch = encoder([{"text": "bad new film"}, {"text": ""}, {"text": "good"}])
    assert "label" not in batch
    assert batch["index"].tolist() == [0, 1, 2]
    assert batch["meta"]["lengths"]["text"].tolist() == [3, 0, 1]
    assert batch["text"]["input_ids"][0, 1] == encoder.vocab("text").unk_id
    assert encoder.decode(encoder(records)["label"], "label") == ["yes", "no"]
    assert encoder([{"text": ""}])["text"]["attention_mask"].tolist() == [[False]]


def test_prompt_is_encoded_without_answer_or_eos(create_encoder):
    records = [{"q": "two and two", "a": "four"}]
    encoder = create_encoder(
        SequenceDataModule(records, fields={"text": Text(column="q", answer="a", eos=True)})
    )
    assert encoder.vocab().decode(encoder([{"q": "two and"}])["text"]["input_ids"]) == [["two", "and"]]


@pytest.mark.parametrize(("answer", "augment"), [(None, [CausalLM()]), ("a", [CausalLM()]), ("a", [])])
def test_prompts_of_causal_run_are_left_padded_without_eos(create_encoder, answer, augment):
    field = Text(column="q", answer=answer, eos=True)
    data = SequenceDataModule([{"q": "x y z", "a": "y"}], fields={"text": field}, augment=augment)
    encoder = create_encoder(data)
    text, vocab = encoder(["x y z", "z"])["text"], encoder.vocab()
    assert text["input_ids"].tolist() == [vocab.encode(["x", "y", "z"]), [1, 1, vocab.encode("z")]]
    assert text["position_ids"][:, -1].tolist() == [2, 0]
    unchanged = Encoder.from_checkpoint("run.ckpt", prompts=False)(["x y z", "z"])["text"]
    assert unchanged["attention_mask"][1].tolist() == (
        [True, False, False] if answer else [True, True, False, False]
    )


def test_serving_does_not_import_lightning(create_encoder):
    create_encoder(SequenceDataModule(write_corpus(["a b a"])))
    script = """
import sys
from lit_seq import Encoder
encoder = Encoder.from_checkpoint("run.ckpt")
print(encoder.decode(encoder(["b a"])["text"]["input_ids"]))
print([name for name in ("lightning", "lightning_fabric", "pytorch_lightning") if name in sys.modules])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300)
    assert output.splitlines() == ["['b a']", "[]"]


def test_checkpoint_without_data_state_raises():
    with pytest.raises(ValueError, match="SequenceDataModule"):
        Encoder.from_checkpoint({"state_dict": {}})


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_left_padded_prompt_has_same_logits_as_unpadded_prompt(create_encoder, model_type):
    prompts = ["a b c d e f", "c a"]
    encoder = create_encoder(SequenceDataModule(write_corpus(prompts), fields={"text": Text(pad_left=True)}))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(encoder.vocab()), eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def compute_last_logits(texts):
        text = encoder(texts)["text"]
        step_logits = model.generate(
            **text, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        ).logits
        return model(**text).logits[-1, -1], torch.stack(step_logits)[:, -1]

    torch.testing.assert_close(
        compute_last_logits(prompts), compute_last_logits(prompts[1:]), atol=1e-4, rtol=1e-4
    )


def test_numpy_integer_settings_survive_checkpoint(create_encoder):
    field = Text(max_length=np.int64(2), min_count=np.int32(2), max_size=np.int64(9), overflow="truncate")
    encoder = create_encoder(SequenceDataModule(write_corpus(["a b a"]), fields={"text": field}))
    assert encoder(["a b a"])["text"]["input_ids"].tolist() == [[3, 0]]
