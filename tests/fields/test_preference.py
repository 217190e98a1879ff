"""Preference pairs: their encoding, their batches, their log-probabilities and the DPO loss."""

import copy
import random
import runpy
from pathlib import Path

import lightning as L
import pytest
import torch
from support import decode_segments, load_steps
from torch.nn import functional as F

from lit_seq import Buckets, Encoder, Mixture, Numbers, Packing, Preference, SequenceDataModule, Windows
from lit_seq.augment import CausalLM
from lit_seq.callbacks import set_seed
from lit_seq.inspection import inspect, replay
from lit_seq.labels import select_labels, sum_log_probs

BATCHING_MODES = [
    Buckets(max_tokens=61),
    Buckets(max_tokens=None, max_rows=5, by_length=False),
    Buckets(max_tokens=64, num_buckets=2, static_shapes=True, pad_to_multiple_of=4),
    Buckets(max_tokens=100, equal_rows=True),
    Packing(32, 64),
]


def generate_pairs(count=23, seed=0):
    rng = random.Random(seed)
    return [
        {
            column: " ".join(f"{column[0]}{rng.randrange(9)}" for _ in range(rng.randint(1, 6)))
            for column in ("prompt", "chosen", "rejected")
        }
        for _ in range(count)
    ]


def create_data(records, batching=None, **settings):
    fields = {"text": Preference(**{"eos": True} | settings)}
    return SequenceDataModule(records, records, fields=fields, batching=batching, augment=[CausalLM()])


def get_expected_tokens(data, record):
    eos = str(data.vocab().decode(data.vocab().eos_id))
    return [(*record["prompt"].split(), *record[column].split(), eos) for column in ("chosen", "rejected")]


def compute_dpo_losses(policy, reference):
    chosen, rejected = (policy - reference).view(-1, 2).unbind(1)
    return -F.logsigmoid(0.1 * (chosen - rejected))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("batching", BATCHING_MODES)
def test_each_pair_is_adjacent_in_one_batch_across_ranks(batching, split):
    records = generate_pairs()
    data, indices = create_data(records, batching), []
    for step in load_steps(data, split, ranks=2, accumulation=2 if split == "train" else 1):
        pair_count = sum(batch["meta"]["examples"] for batch in step) // 2
        for batch in step:
            batch_indices = batch["index"][batch["index"] >= 0].tolist()[::2]
            indices += batch_indices
            expected = [tokens for i in batch_indices for tokens in get_expected_tokens(data, records[i])]
            assert decode_segments(data, batch) == expected
            assert batch["text"]["input_ids"].numel() <= (batching.max_tokens or 1000)
            assert len(batch["text"]["input_ids"]) <= (getattr(batching, "max_rows", None) or 1000)
            if split == "train":
                assert batch["loss_weight"] == pytest.approx(len(step) * len(batch_indices) / pair_count)
            labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
            completions = [token for tokens in expected for token in tokens if token[0] != "p"]
            assert batch["meta"]["targets"] == len(completions)
            if batch_indices:
                assert list(map(str, data.vocab().decode(labels[labels != -100]))) == completions
    assert sorted(indices) == list(range(len(records)))


def test_mixture_repeats_a_value_for_both_sequences_of_its_pair():
    corpora = [
        [record | {"margin": 100 * seed + index} for index, record in enumerate(generate_pairs(7, seed))]
        for seed in range(2)
    ]
    fields = {"text": Preference(eos=True), "margin": Numbers(per_token=False)}
    data = SequenceDataModule(Mixture(dict(zip("ab", corpora, strict=True))), fields=fields)
    for batch in data.loader("train"):
        origins = zip(batch["meta"]["source"].tolist(), batch["index"].tolist(), strict=True)
        records = [corpora[source][index] for source, index in origins]
        assert batch["margin"].tolist() == [record["margin"] for record in records]
        assert decode_segments(data, batch) == [
            t for each in records[::2] for t in get_expected_tokens(data, each)
        ]


@pytest.mark.parametrize(
    ("name", "batching"),
    [
        ("llama", Buckets(64)),
        ("bart", Buckets(64)),
        *(("llama", Packing(32, 64, attention=each)) for each in ("mask", "positions", "varlen")),
        pytest.param("llama", Packing(32, 64, attention="flex"), marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_log_probabilities_equal_those_of_each_sequence_alone(name, batching):
    architectures = pytest.importorskip("attention.architectures")
    records = generate_pairs(5)
    data = create_data(records, batching, pad_left=name == "llama")
    implementation = "flex_attention" if getattr(batching, "attention", None) == "flex" else None
    model = architectures.create_model(name, len(data.vocab()), implementation)
    reference = architectures.create_model(name, len(data.vocab()))
    data.configure_for_model(model)
    for batch in data.iterate_batches("val"):
        expected = []
        for record in (records[index] for index in batch["index"][::2]):
            for column in ("chosen", "rejected"):
                words = f"{record['prompt']} {record[column]}".split()
                ids = torch.tensor([*data.vocab().encode(words), data.vocab().eos_id])
                log_probs = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
                expected.append(log_probs[len(record["prompt"].split()) - 1 :].sum())
        logits = model(**batch["text"]).logits
        selected_logits = logits.flatten(0, 1)[select_labels(batch, shift=True).indices]
        for each in (logits, selected_logits):
            torch.testing.assert_close(sum_log_probs(batch, each), torch.stack(expected))
        with pytest.raises(ValueError, match="`logits` must have the shape"):
            sum_log_probs(batch, logits[:, :-1])


@pytest.mark.parametrize("batching", [Buckets(64), Packing(32, 64)])
def test_max_length_applies_to_each_sequence(batching, caplog):
    records = [
        {"prompt": "p", "chosen": "a b c", "rejected": "d e f"},
        {"prompt": "p", "chosen": "a", "rejected": "b c d e f"},
    ]
    with pytest.raises(ValueError, match=r"line 2: .* at most 4 tokens each, got \[2, 6\]"):
        create_data(records, batching, max_length=4, eos=False).loader("train")
    (batch,) = create_data(records, batching, max_length=4, eos=False, overflow="drop").loader("train")
    assert batch["index"].tolist() == [0, 0]
    assert "1 too long and dropped, 8 tokens omitted" in caplog.text
    data = create_data(records[1:], batching, max_length=4, eos=False, overflow="truncate")
    assert decode_segments(data, next(iter(data.loader("train")))) == [("p", "a"), ("p", "b", "c", "d")]


@pytest.mark.parametrize(
    ("batching", "message"),
    [
        (Packing(6), r"line 1: .* at most 6 tokens together, got \[3, 4\]"),
        (Buckets(7), r"line 1: .* at most 3 tokens each, got \[3, 4\]"),
        (Buckets(max_rows=1), "`Buckets.max_rows` must be at least 2"),
        (Windows(8), "under Buckets or Packing"),
    ],
)
def test_batching_that_cannot_contain_a_pair_raises(batching, message):
    with pytest.raises(ValueError, match=message):
        create_data([{"prompt": "p", "chosen": "a", "rejected": "b c"}], batching).loader("train")


def test_empty_record_is_skipped_and_empty_sequence_raises():
    empty = {"prompt": "", "chosen": "", "rejected": ""}
    assert len(create_data([empty, *generate_pairs(2)]).store("train")) == 2
    with pytest.raises(ValueError, match=r"line 3: .* has no tokens"):
        create_data([*generate_pairs(2), empty | {"rejected": "a"}], eos=False).loader("train")


@pytest.mark.slow
def test_messages_label_only_the_assistant_turns_of_each_completion(load_tokenizer):
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    roles = ["user", "assistant", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    record = {"prompt": messages[:3], "chosen": messages[3:], "rejected": [messages[5] | {"name": "bot"}]}
    data = create_data([record], tokenizer=tokenizer, chat=True, eos=False)
    (batch,) = data.iterate_batches("val")
    for column, ids, mask in zip(
        ("chosen", "rejected"), batch["text"]["input_ids"], batch["text"]["attention_mask"], strict=True
    ):
        expected = tokenizer.apply_chat_template(record["prompt"] + record[column], tokenize=False)
        assert tokenizer.decode(ids[mask]) == expected
    labeled = [
        tokenizer.decode(row[row != -100], skip_special_tokens=True) for row in batch["text"]["labels"]
    ]
    assert ["".join(text.split()) for text in labeled] == ["DF", "F"]


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [("a ☃b", "a ☄c", [" ☃b", " ☄c"]), ("abé", "abé!", ["é", "é!"]), ("xy", "zy", ["y", "y"])],
)
def test_implicit_prompt_is_the_common_prefix_of_characters(chosen, rejected, expected):
    records = [{"chosen": "", "rejected": ""}, {"chosen": chosen, "rejected": rejected}]
    data = create_data(records, tokenizer="chars", eos=False, implicit_prompt=True)
    (batch,) = data.iterate_batches("train")
    assert data.decode(batch["text"]["input_ids"]) == [chosen, rejected]
    assert data.decode(batch["text"]["labels"]) == expected


def test_template_formats_the_prompt():
    data = create_data([{"a": "p", "b": "q", "chosen": "c", "rejected": "r"}], eos=False, template="{b} {a}")
    assert decode_segments(data, next(iter(data.loader("train")))) == [("q", "p", "c"), ("q", "p", "r")]


def test_reports_show_both_sequences():
    data = create_data([{"prompt": "p", "chosen": "a", "rejected": "b c"}], eos=False)
    (batch,) = replay(data, 0).batches
    assert [row.texts["text"].tokens for row in batch.rows] == [["p", "a"], ["p", "b", "c"]]
    assert batch.shapes == {"text": (2, 3)}
    assert "p b c" in str(inspect(data))


class BigramDPO(L.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.policy = torch.nn.Embedding(vocab_size, vocab_size)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def training_step(self, batch):
        ids = batch["text"]["input_ids"]
        log_probs = (sum_log_probs(batch, model(ids)) for model in (self.policy, self.reference))
        return compute_dpo_losses(*log_probs).mean() * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.policy.parameters(), lr=1)


def fit_bigram(batching, step_count, checkpoint=None, **options):
    data = create_data(generate_pairs(), batching)
    set_seed(0)
    model = BigramDPO(len(data.vocab()))
    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=step_count, accelerator="cpu", enable_model_summary=False, **options)
    trainer.fit(model, data, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return model.policy.weight


@pytest.mark.parametrize("batching", [Buckets(64), Packing(32, 64)])
def test_resume_gives_equal_weights_and_checkpoint_encodes_prompts(batching):
    expected = fit_bigram(batching, 12)
    assert not torch.equal(fit_bigram(batching, 3), expected)
    assert torch.equal(fit_bigram(batching, 12, "last.ckpt"), expected)
    encoder = Encoder.from_checkpoint("last.ckpt")
    text = encoder(["p1 p2", "p3"])["text"]
    assert encoder.decode(text["input_ids"]) == ["p1 p2", "p3"]
    assert text["attention_mask"].tolist() == [[True, True], [False, True]]


def test_accumulated_gradient_equals_that_of_one_batch():
    expected = fit_bigram(Buckets(4096), 1)
    torch.testing.assert_close(fit_bigram(Packing(32, 64), 1, accumulate_grad_batches=16), expected)


def create_trl_records(chat):
    records = [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, I believe."},
        {"prompt": "What is 2 + 2?\n", "chosen": "It is 4.", "rejected": "5"},
        # The prompt's last token merges with only one of the completions.
        {"prompt": "She was walk", "chosen": "ing home.", "rejected": ", then ran."},
    ]
    if not chat:
        return records
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]
    return [
        {"prompt": [*history * index, {"role": "user", "content": record["prompt"]}]}
        | {key: [{"role": "assistant", "content": record[key].strip()}] for key in ("chosen", "rejected")}
        for index, record in enumerate(records)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("implicit_prompt", [False, True])
def test_dpo_loss_and_gradients_equal_those_of_trl(load_tokenizer, chat, implicit_prompt):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    create_model = pytest.importorskip("attention.architectures").create_model
    tokenizer, records = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), create_trl_records(chat)
    if implicit_prompt:
        records = [{key: each["prompt"] + each[key] for key in ("chosen", "rejected")} for each in records]
    settings = {"chat": chat, "eos": not chat, "separator": "", "implicit_prompt": implicit_prompt}
    policy = create_model("llama", len(tokenizer))
    reference = copy.deepcopy(policy).requires_grad_(False)
    for parameter in reference.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    trainer = trl.DPOTrainer(
        copy.deepcopy(policy),
        copy.deepcopy(reference),
        trl.DPOConfig("trl", use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=copy.deepcopy(tokenizer),
    )
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    expected_gradients = torch.autograd.grad(expected, list(trainer.model.parameters()))
    assert abs(expected.item() - 0.693) > 0.001  # log 2 would not depend on the tokens

    for batching in (Buckets(), *(Packing(256, attention=each) for each in ("mask", "positions", "varlen"))):
        data = create_data(records, batching, tokenizer=tokenizer, **settings)
        models = torch.nn.ModuleList(map(copy.deepcopy, (policy, reference)))
        data.configure_for_model(models)
        (batch,) = data.iterate_batches("train")
        loss = compute_dpo_losses(*(sum_log_probs(batch, m(**batch["text"]).logits) for m in models)).mean()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            torch.autograd.grad(loss, list(models[0].parameters())), expected_gradients
        )


@pytest.mark.slow
def test_dpo_example_learns_the_preference(load_tokenizer):
    load_tokenizer("distilbert/distilgpt2")  # skips the test without access to the model
    metrics = runpy.run_path(str(Path(__file__).parents[2] / "examples/dpo.py"))["main"]([])
    assert metrics["accuracy"] > 0.9
    assert metrics["loss"] < 0.5
