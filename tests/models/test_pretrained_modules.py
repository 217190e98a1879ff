"""The losses and metrics of the pretrained modules equal those of independent references."""

import random
from pathlib import Path

import lightning as L
import pytest
import torch
from tiny_models import save_tiny_model
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from benchmarks.finetune_baseline import find_spans
from lit_seq import Buckets, Label, Packing, SequenceDataModule, Tags, Text
from lit_seq.augment import CausalLM, MaskTokens, SeqToSeq
from lit_seq.models import HFCausalLM, HFClassifier, HFMaskedLM, HFSeq2SeqLM, HFTagger, Lora, export_model
from lit_seq.models.hf.metrics import SpanF1

TEXTS = [" ".join(f"w{(7 * row + index) % 20}" for index in range(2 + row % 9)) for row in range(24)]


def create_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)


def compute_test_metrics(module, data):
    return {name: each[name] for each in create_trainer().test(module, data, verbose=False) for name in each}


def compute_f1(predicted, expected):
    pairs = [
        (find_spans(first), find_spans(second)) for first, second in zip(predicted, expected, strict=True)
    ]
    return 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)


@pytest.mark.parametrize(
    ("module_class", "model_type", "objective", "batching"),
    [
        (HFCausalLM, "gpt2", CausalLM(), Packing(16, 64)),
        (HFCausalLM, "gpt2", CausalLM(), Packing(16, 64, attention="varlen")),
        (HFMaskedLM, "bert", MaskTokens(), Packing(16, 64)),
        (HFSeq2SeqLM, "t5", SeqToSeq(), Buckets(64)),
    ],
)
def test_loss_at_labeled_positions_equals_the_models_own(module_class, model_type, objective, batching):
    name = save_tiny_model(model_type, "pretrained")
    columns = {"text": TEXTS} | ({"target": TEXTS[::-1]} if model_type == "t5" else {})
    options = {"fields": {column: Text(tokenizer=name) for column in columns}, "augment": [objective]}
    module = module_class(name, max_new_tokens=1)
    metrics = compute_test_metrics(module, SequenceDataModule(test=columns, batching=batching, **options))

    logit_counts = []
    module.model.get_output_embeddings().register_forward_hook(
        lambda *args: logit_counts.append(args[2].shape[1])
    )
    (batch,) = SequenceDataModule(test=columns, **options).iterate_batches("test")
    module.eval().compute_logits(batch)
    assert logit_counts == [batch["meta"]["targets"]]
    expected = module.model(**batch["text"]).loss
    assert metrics["test/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["test/perplexity"] == pytest.approx(expected.exp().item(), rel=1e-4)


@pytest.mark.parametrize("batching", [Buckets(24), Packing(6, 24)], ids=["padded", "packed_and_split"])
def test_span_f1_of_each_set_equals_that_of_conlleval(batching):
    name, rng = save_tiny_model("bert", "pretrained"), random.Random(0)
    tags = [rng.choices(["O", "B-X", "I-X"], [1, 1, 4], k=len(text.split())) for text in TEXTS]
    sets = {"all": {"text": TEXTS, "tags": tags}, "few": {"text": TEXTS[:9], "tags": tags[:9]}}
    fields = {"text": Text(tokenizer=name, overflow="split"), "tags": Tags()}
    data, module = (
        SequenceDataModule(sets["all"], test=sets, fields=fields, batching=batching),
        HFTagger(name),
    )
    module.configure_task(data)
    with torch.no_grad():  # predict I-X everywhere, whatever the context
        module.model.classifier.bias[data.vocab("tags").lookup(["I-X"])] = 100
    metrics = compute_test_metrics(module, data)
    for set_name, columns in sets.items():
        expected = compute_f1([["I-X"] * len(row) for row in columns["tags"]], columns["tags"])
        assert metrics[f"test/{set_name}/f1"] == pytest.approx(expected)
        assert expected > 0


@pytest.mark.parametrize(
    ("predicted", "expected", "f1"),
    [
        ("B-X I-X B-X I-Y O", "B-X I-X B-X B-Y O", 1.0),
        ("B-X I-X I-X O B-Y", "B-X I-X O O B-Y", 0.5),
        ("S-X B-X E-X I-X", "B-X B-X I-X B-X", 1.0),
        ("O O", "O O", 0.0),
    ],
)
def test_span_f1_follows_the_tagging_scheme(predicted, expected, f1):
    names = ["O", "B-X", "I-X", "E-X", "S-X", "B-Y", "I-Y"]
    class_ids = [torch.tensor(list(map(names.index, tags.split()))) for tags in (predicted, expected)]
    zeros = torch.zeros_like(class_ids[0])
    assert SpanF1(names)(zeros, zeros, *class_ids) == f1


@pytest.mark.parametrize(
    ("field", "labels", "loss_function"),
    [
        (Label(multiple=True), [["a"], ["b", "c"], ["a", "c"]], F.binary_cross_entropy_with_logits),
        (Label(), [{"a": 0.2, "b": 0.8}, {"a": 1.0, "b": 0.0}, {"a": 0.6, "b": 0.4}], F.cross_entropy),
    ],
    ids=["multiple", "scores"],
)
def test_classifier_loss_suits_the_label(field, labels, loss_function):
    name, columns = save_tiny_model("gpt2", "pretrained"), {"text": TEXTS[:3], "label": labels}
    data = SequenceDataModule(columns, test=columns, fields={"text": Text(tokenizer=name), "label": field})
    module = HFClassifier(name)
    loss = compute_test_metrics(module, data)["test/loss"]
    (batch,) = data.iterate_batches("test")
    assert loss == pytest.approx(loss_function(module.eval()(**batch["text"]).logits, batch["label"]).item())


def test_learning_rate_warms_up_and_decays_with_dropout_enabled():
    name, observed = save_tiny_model("gpt2", "pretrained"), []

    class Observer(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            assert all(each.training for each in module.model.modules())
            observed.append(trainer.optimizers[0].param_groups[0]["lr"])

    data = SequenceDataModule({"text": TEXTS}, fields={"text": Text(tokenizer=name)}, augment=[CausalLM()])
    trainer = create_trainer(max_steps=6, callbacks=Observer(), precision="bf16-mixed", gradient_clip_val=1)
    trainer.fit(HFCausalLM(name, learning_rate=0.4, warmup_ratio=0.3), data)
    assert observed == pytest.approx([0.2, 0.4, 0.4, 0.3, 0.2, 0.1])


def test_export_merges_adapters_and_encodes_prompts_as_the_field_does():
    name = save_tiny_model("gpt2", "pretrained")
    fields = {"text": Text(tokenizer=name, bos=True, eos=True, lowercase=True)}
    data = SequenceDataModule({"text": TEXTS}, fields=fields, augment=[CausalLM()])
    trainer = create_trainer(max_steps=3)
    trainer.fit(HFCausalLM(name, lora=Lora(rank=2), learning_rate=0.05), data)
    trainer.save_checkpoint("last.ckpt")
    module = HFCausalLM.load_from_checkpoint("last.ckpt", weights_only=True).eval()
    export_model(module, data.pipeline.encoders, "exported")

    inputs = AutoTokenizer.from_pretrained("exported")("W1 W2", return_tensors="pt")
    assert inputs["input_ids"].tolist() == [[3, 6, 7]]
    exported, pretrained = (
        AutoModelForCausalLM.from_pretrained(path)(**inputs).logits for path in ("exported", name)
    )
    torch.testing.assert_close(exported, trainer.lightning_module.eval()(**inputs).logits)
    torch.testing.assert_close(exported, module(**inputs).logits)
    assert not torch.allclose(exported, pretrained, atol=1e-3)


@pytest.mark.parametrize("added_tokens", [[], ["new"]], ids=["same_vocabulary", "added_token"])
def test_untied_output_layer_is_preserved_although_the_config_ties_it(added_tokens):
    """FLAN-T5 and mT5 are such models in transformers 5."""
    name = save_tiny_model("t5", "pretrained")
    pretrained = AutoModelForSeq2SeqLM.from_pretrained(name)
    pretrained.lm_head.weight = torch.nn.Parameter(torch.randn_like(pretrained.lm_head.weight))
    pretrained.save_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(added_tokens)
    tokenizer.save_pretrained(name)
    fields = {"text": Text(tokenizer=name), "target": Text(tokenizer=name)}
    data = SequenceDataModule({"text": TEXTS, "target": TEXTS}, fields=fields, augment=[SeqToSeq()])
    trainer = create_trainer(max_steps=1)
    trainer.fit(HFSeq2SeqLM(name, learning_rate=0), data)
    trainer.save_checkpoint("last.ckpt")
    module = HFSeq2SeqLM.load_from_checkpoint("last.ckpt", weights_only=True)
    export_model(module, data.pipeline.encoders, "exported")

    inputs = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.tensor([[6, 7, 1]]))
    expected = pretrained(**inputs).logits
    for model in (trainer.lightning_module, module, AutoModelForSeq2SeqLM.from_pretrained("exported")):
        torch.testing.assert_close(model.eval()(**inputs).logits[..., : expected.shape[2]], expected)


def test_export_equals_a_model_whose_position_table_is_not_saved():
    name = save_tiny_model("t5", "pretrained")
    sizes = {"d_model": 16, "encoder_layers": 0, "decoder_layers": 0, "max_position_embeddings": 32}
    config = AutoConfig.for_model("marian", vocab_size=99, pad_token_id=0, decoder_start_token_id=0, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(name)
    fields = {"text": Text(tokenizer=name), "target": Text(tokenizer=name)}
    data = SequenceDataModule({"text": TEXTS, "target": TEXTS}, fields=fields, augment=[SeqToSeq()])
    module = HFSeq2SeqLM(name, learning_rate=0.1)
    create_trainer(max_steps=1).fit(module, data)
    export_model(module, data.pipeline.encoders, "exported")

    inputs = dict.fromkeys(["input_ids", "decoder_input_ids"], torch.tensor([[6, 7, 1]]))
    exported = AutoModelForSeq2SeqLM.from_pretrained("exported")
    torch.testing.assert_close(exported(**inputs).logits, module.eval()(**inputs).logits)


def test_pretrained_head_keeps_the_meaning_of_each_class_name():
    name, class_names = save_tiny_model("bert", "pretrained"), ["NEUTRAL", "POSITIVE", "NEGATIVE"]
    pretrained = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(class_names))
    )
    torch.nn.init.normal_(pretrained.classifier.bias)
    pretrained.save_pretrained(name)
    columns = {"text": TEXTS, "label": ["negative", "neutral", "positive"] * 8}
    data = SequenceDataModule(columns, fields={"text": Text(tokenizer=name), "label": Label()})
    module = HFClassifier(name, lora=Lora(rank=2))
    module.configure_task(data)

    input_ids = torch.tensor([[3, 6, 7, 1]])
    expected = dict(zip(map(str.lower, class_names), pretrained(input_ids).logits[0].tolist(), strict=True))
    logits = module.eval()(input_ids=input_ids).logits[0].tolist()
    assert dict(zip(data.vocab("label"), logits, strict=True)) == pytest.approx(expected, abs=1e-5)


def test_export_writes_into_an_existing_empty_directory_without_replacing_it(monkeypatch):
    name = save_tiny_model("gpt2", "pretrained")
    data = SequenceDataModule({"text": TEXTS}, fields={"text": Text(tokenizer=name)}, augment=[CausalLM()])
    module = HFCausalLM(name)
    module.configure_task(data)
    Path("exported").mkdir()
    monkeypatch.chdir("exported")  # like a mount point, the working directory cannot be replaced
    export_model(module, data.pipeline.encoders, ".")
    file_names = {path.name for path in Path().iterdir()}
    assert file_names >= {"config.json", "model.safetensors", "tokenizer.json"}
    assert Path("model.safetensors").stat().st_mode == Path("config.json").stat().st_mode
    assert not any(file_name.startswith(".") for file_name in file_names)
    with pytest.raises(ValueError, match="must be a new or empty directory"):
        export_model(module, data.pipeline.encoders, ".")


def test_model_name_may_start_with_the_home_directory(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    name = f"~/{save_tiny_model('gpt2', 'pretrained')}"
    data = SequenceDataModule({"text": TEXTS}, fields={"text": Text(tokenizer=name)}, augment=[CausalLM()])
    module = HFCausalLM(name)
    module.configure_task(data)
    assert module.model.config.model_type == "gpt2"


@pytest.mark.parametrize("layer_name", ["lm_head", "wte"])
def test_adapter_on_a_tied_layer_raises_because_a_merge_would_change_both(layer_name):
    name = save_tiny_model("gpt2", "pretrained")
    data = SequenceDataModule({"text": TEXTS}, fields={"text": Text(tokenizer=name)}, augment=[CausalLM()])
    with pytest.raises(ValueError, match=f"must not include a layer with tied weights, got .*{layer_name}"):
        HFCausalLM(name, lora=Lora(rank=2, target_modules=["c_attn", layer_name])).configure_task(data)
