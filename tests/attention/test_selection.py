"""The format is chosen on the model inside a LightningModule, and choosing it leaves no trace."""

import pickle
import random

import lightning as L
import numpy as np
import pytest
import torch
import transformers
from attention.architectures import create_model
from attention.packed_runs import VOCAB_SIZE, assert_close, compute_unpacked, create_data

from lit_seq import Buckets, Packing, SequenceDataModule, Tags, Text

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class LanguageModel(L.LightningModule):
    def __init__(self, model, **other_models):
        super().__init__()
        self.model, self.others = model, torch.nn.ModuleDict(other_models)
        self.step_count = 0

    def training_step(self, batch):
        self.step_count += 1
        return self.model(**batch["text"]).loss * batch["loss_weight"]

    def validation_step(self, batch):
        self.log("loss", self.model(**batch["text"]).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.1)


def validate(module, data, **options):
    return torch.tensor(L.Trainer(**QUIET, **options).validate(module, data, verbose=False)[0]["loss"])


@pytest.mark.parametrize("callbacks", [True, False])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
def test_trainer_finds_the_model_and_keeps_its_window(wrap, callbacks):
    model = create_model("mistral", VOCAB_SIZE)
    loss = validate(LanguageModel(wrap(model)), create_data(Packing(24, 96), callbacks=callbacks))
    assert_close(loss, compute_unpacked(model)[0])


def test_each_trainer_call_selects_for_its_own_model():
    data = create_data(Packing(24, 48), causal=False)
    for name in ("bert", "roberta"):
        model = create_model(name, VOCAB_SIZE)
        assert_close(validate(LanguageModel(model), data), compute_unpacked(model, causal=False)[0])


def test_trainer_raises_before_the_first_step():
    module = LanguageModel(create_model("mamba", VOCAB_SIZE))
    with pytest.raises(ValueError, match=r"(?s)MambaForCausalLM.*Use `Buckets`"):
        L.Trainer(max_steps=1, limit_val_batches=0, **QUIET).fit(module, create_data(Packing(24, 48)))
    assert module.step_count == 0


def test_frozen_teacher_is_verified_and_unrelated_model_is_not():
    student, data = create_model("llama", VOCAB_SIZE), create_data(Packing(24, 48))
    scorer = create_model("mamba", VOCAB_SIZE + 1).requires_grad_(False)
    assert_close(validate(LanguageModel(student, scorer=scorer), data), compute_unpacked(student)[0])
    teacher = create_model("mistral", VOCAB_SIZE).requires_grad_(False)
    module = LanguageModel(teacher, student=student)
    assert_close(validate(module, data), compute_unpacked(create_model("mistral", VOCAB_SIZE))[0])


def test_frozen_teacher_whose_vocabulary_is_padded_differently_keeps_its_window():
    teacher = create_model("mistral", VOCAB_SIZE + 8).requires_grad_(False)
    module = LanguageModel(teacher, student=create_model("mistral", VOCAB_SIZE, sliding_window=100))
    expected, _ = compute_unpacked(create_model("mistral", VOCAB_SIZE + 8))
    assert_close(validate(module, create_data(Packing(24, 48))), expected)


def test_training_with_dropout_is_unaffected_by_verification(monkeypatch):
    def train():
        module = LanguageModel(create_model("gpt2", VOCAB_SIZE).train())
        data = create_data(Packing(24, 48), callbacks={"seeding": False})
        L.Trainer(max_steps=3, **QUIET).fit(module, data)
        return module.state_dict()

    verified = train()
    monkeypatch.setattr("lit_seq.device_hooks.find_text_models", lambda module: [])
    assert_close(verified, train(), tolerance=0)


def test_verification_restores_modes_buffers_and_random_state():
    model = create_model("llama", VOCAB_SIZE).train()
    model.lm_head.eval()
    model.register_buffer("call_count", torch.zeros(()))

    def count_call(module, inputs):
        module.call_count += torch.rand(()) + random.random() + np.random.rand()  # noqa: NPY002

    def get_state():
        modes = [module.training for module in model.modules()]
        generators = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())  # noqa: NPY002
        return modes, float(model.call_count), generators, [each.grad for each in model.parameters()]

    model.register_forward_pre_hook(count_call)
    expected = get_state()
    create_data(Packing(24, 48)).configure_for_model(model)
    assert get_state() == expected


@pytest.mark.parametrize("name", ["esm", "bloom", "bart", "deberta"])
def test_adapted_model_pickles_and_keeps_its_unpacked_outputs(name):
    model, ids = create_model(name, VOCAB_SIZE), torch.tensor([[5, 2, 7, 1]])
    expected = model(input_ids=ids, attention_mask=ids != 1).logits
    create_data(Packing(24, 48), augment=[]).configure_for_model(model)
    actual = pickle.loads(pickle.dumps(model))(input_ids=ids, attention_mask=ids != 1).logits
    assert_close(actual, expected, tolerance=0)


@pytest.mark.parametrize(
    ("name", "packing", "reason"),
    [
        ("distilbert", Packing(24, 48, attention="positions"), "examples affect each other"),
        ("roberta", Packing(24, 48, first_position=0), "differ from the unpacked"),
        ("llama", Packing(24, 48, attention="positions", causal=False), "only a mask can apply causal=False"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_explicit_setting_raises(name, packing, reason, dtype):
    model = create_model(name, VOCAB_SIZE, initializer_range=0.02).to(dtype)
    with pytest.raises(ValueError, match=reason):
        create_data(packing, augment=[]).configure_for_model(model)


def sees_later_tokens(batch):
    return bool(batch["text"]["attention_mask"][0, 0, 0, 1] == 0)


def test_objective_that_contradicts_the_model_needs_explicit_causality():
    model = create_model("llama", VOCAB_SIZE)
    with pytest.raises(ValueError, match=r"bidirectional model.*Packing\(causal=False\)"):
        create_data(Packing(24, 48), causal=False).configure_for_model(model)
    data = create_data(Packing(24, 48, causal=False), causal=False)
    data.configure_for_model(model)
    assert sees_later_tokens(next(data.iterate_batches("val")))


def test_model_and_not_tokenizer_determines_causality():
    records = {"text": ["a b c", "d e"], "tags": ["X Y X", "Y Y"]}
    fields = {"text": Text(tokenizer="google-t5/t5-small"), "tags": Tags()}
    data = SequenceDataModule(records, records, fields=fields, batching=Packing(24, 48))
    config = transformers.T5Config(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    data.configure_for_model(transformers.T5ForTokenClassification(config))
    assert sees_later_tokens(next(data.iterate_batches("val")))

    fields = {"text": Text(tokenizer="distilbert/distilbert-base-uncased")}
    data = SequenceDataModule(records, records, fields=fields, batching=Packing(24, 48))
    data.configure_for_model(create_model("gemma", len(data.vocab())))
    assert not sees_later_tokens(next(data.iterate_batches("val")))


def test_checkpoint_of_masked_model_stays_bidirectional_without_its_objective():
    trainer = L.Trainer(max_steps=1, **QUIET)
    trainer.fit(LanguageModel(create_model("bert", VOCAB_SIZE)), create_data(Packing(24, 48), causal=False))
    trainer.save_checkpoint("last.ckpt")
    data = SequenceDataModule.from_checkpoint("last.ckpt", predict={"text": [[3, 4, 5], [6, 7]]})
    assert sees_later_tokens(next(data.iterate_batches("predict")))


@pytest.mark.parametrize(("batching", "expected"), [(Buckets(48), False), (Packing(24, 48), True)])
def test_cudnn_attention_is_disabled_only_while_shapes_vary(batching, expected):
    module, states = LanguageModel(create_model("llama", VOCAB_SIZE)), set()
    module.model.lm_head.register_forward_hook(
        lambda *_: states.add(torch.backends.cuda.cudnn_sdp_enabled()) if module.step_count else None
    )
    L.Trainer(max_steps=2, **QUIET).fit(module, create_data(batching))
    assert states == {expected}
    assert {
        torch.backends.cuda.cudnn_sdp_enabled() for _ in create_data(batching).iterate_batches("val")
    } == states
    assert torch.backends.cuda.cudnn_sdp_enabled()


def create_peft_model(config):
    import peft  # the CUDA tests import this file where peft is missing

    return peft.get_peft_model(create_model("llama", VOCAB_SIZE), config).eval()


def test_lora_model_gives_unpacked_loss():
    import peft  # the CUDA tests import this file where peft is missing

    model = create_peft_model(peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    assert_close(validate(LanguageModel(model), create_data(Packing(24, 48))), compute_unpacked(model)[0])


def test_prompt_tuning_keeps_its_labels_and_cannot_be_packed():
    import peft  # the CUDA tests import this file where peft is missing

    model = create_peft_model(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    data = create_data(Buckets(48))
    expected = next(data.iterate_batches("val"))["text"]["labels"]
    data.configure_for_model(model)
    assert next(data.iterate_batches("val"))["text"]["labels"].equal(expected)
    with pytest.raises(ValueError, match="one vector for each token"):
        create_data(Packing(24, 48)).configure_for_model(model)


def test_head_that_pools_a_row_raises():
    model = transformers.AutoModelForSequenceClassification.from_config(
        create_model("bert", VOCAB_SIZE).config
    )
    with pytest.raises(ValueError, match=r"one vector for each token.*Use `Buckets`"):
        create_data(Packing(24, 48), augment=[]).configure_for_model(model)


@pytest.mark.parametrize("batching", [Buckets(48), Packing(24, 48)])
def test_custom_pretrained_model_without_the_text_interface_gets_the_default_batch(batching):
    class CustomModel(transformers.PreTrainedModel):
        def forward(self, input_ids):
            raise AssertionError("the model must not be probed")

    data = create_data(batching)
    expected = next(data.iterate_batches("val"))["text"]
    data.configure_for_model(CustomModel(transformers.PreTrainedConfig()))
    assert_close(next(data.iterate_batches("val"))["text"], expected, tolerance=0)


def test_mask_without_a_transformers_model_has_the_precision_of_the_trainer():
    class MaskRecorder(L.LightningModule):
        def validation_step(self, batch):
            self.mask_dtype = batch["text"]["attention_mask"].dtype

    module = MaskRecorder()
    L.Trainer(precision="bf16-true", **QUIET).validate(module, create_data(Packing(24, 48)), verbose=False)
    assert module.mask_dtype == torch.bfloat16
