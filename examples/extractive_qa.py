"""Train an extractive question answering model, with a custom field that locates the answer's words.

python examples/extractive_qa.py                 # on generated data
python examples/extractive_qa.py squad.jsonl     # id, question, context, answers.text, answers.answer_start
"""

import argparse
import random
from dataclasses import dataclass

import lightning as L
import numpy as np
import pyarrow.compute as pc
import torch
from torch import nn
from torch.nn import functional as F

from lit_seq import Buckets, Passthrough, SequenceDataModule, Text
from lit_seq.fields import EncodedChunk, Field, FieldEncoder, RecordError, flatten_lists


@dataclass(frozen=True, kw_only=True)
class AnswerSpan(Field):
    """The indices of the first and the last word of an answer, which SQuAD locates by character."""

    context: str = "context"

    def get_columns(self, name):
        return self.context, f"{self.column or name}.text", f"{self.column or name}.answer_start"

    def create_encoder(self, name, vocab, state):
        return AnswerSpanEncoder(name, self, vocab, state)


class AnswerSpanEncoder(FieldEncoder):
    role, dtype = "target", np.dtype(np.int32)

    def encode(self, table, options):
        contexts, texts, starts = (table[name].combine_chunks() for name in self.get_columns(options))
        if not len(table):
            return EncodedChunk(np.zeros((0, 2)))
        if not (answer_counts := np.diff(flatten_lists(texts)[1])).all():
            raise RecordError(
                answer_counts.argmin(), "a question must have an answer. Filter out the others."
            )
        first = pc.list_element(starts, 0).to_numpy()
        last = first + pc.utf8_length(pc.list_element(texts, 0)).to_numpy() - 1
        lengths = pc.utf8_length(contexts).to_numpy()
        if (is_outside := (first < 0) | (last < first) | (last >= lengths)).any():
            raise RecordError(is_outside.argmax(), "the answer must be a part of the context.")
        # Each context follows a space, so one cumulative sum counts the words of the whole chunk.
        characters = np.frombuffer(" ".join(["", *contexts.to_pylist()]).encode("utf-32-le"), "<U1")
        is_space = np.char.isspace(characters)
        word_counts = np.append(0, np.cumsum(is_space[:-1] & ~is_space[1:]))
        offsets = (np.cumsum(lengths + 1) - lengths)[:, None]
        return EncodedChunk(word_counts[offsets + np.stack([first, last], 1)] - word_counts[offsets - 1] - 1)


class SpanPredictor(L.LightningModule):
    def __init__(self, vocab_size, hidden_size=48):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.input = nn.Linear(2 * hidden_size + 1, hidden_size)
        self.convs = nn.ModuleList(nn.Conv1d(hidden_size, hidden_size, 7, padding=3) for _ in range(2))
        self.output = nn.Linear(hidden_size, 2)

    def forward(self, question, context):
        """Return the logits [rows, width, 2] of the first and the last word."""
        question_mask, mask = question["attention_mask"][:, None], context["attention_mask"][..., None]
        is_match = context["input_ids"][..., None] == question["input_ids"][:, None]
        in_question = (is_match & question_mask).any(-1, keepdim=True)
        query = (question_mask / question_mask.sum(-1, keepdim=True)) @ self.embedding(question["input_ids"])
        words = self.embedding(context["input_ids"])
        hidden = self.input(torch.cat([words, words * query, 4 * in_question], -1))
        for conv in self.convs:
            hidden = hidden + conv((hidden * mask).mT).mT.relu()
        return self.output(hidden).masked_fill(~mask, -1e4)

    def training_step(self, batch):
        logits = self(batch["question"], batch["context"])
        return F.cross_entropy(logits, batch["answers"]) * batch["loss_weight"]

    def validation_step(self, batch):
        spans = self(batch["question"], batch["context"]).argmax(1)
        self.log("exact_match", (spans == batch["answers"]).all(1).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def generate_records(record_count=4000):
    """Yield contexts of four facts about two people, with a question about one of the facts."""
    rng = random.Random(0)
    values = {
        "lives": ["Oslo", "São Paulo", "New York", "Rio de Janeiro", "Zürich"],
        "works": ["a bank", "the harbor", "a small bakery", "advertising"],
    }
    for index in range(record_count):
        people = [f"Person{number}" for number in rng.sample(range(50), 2)]
        facts = [(person, verb, rng.choice(values[verb])) for person in people for verb in values]
        rng.shuffle(facts)
        context = " ".join("{} {} in {}.".format(*fact) for fact in facts)
        person, verb, answer = rng.choice(facts)
        start = context.index(prefix := f"{person} {verb} in ") + len(prefix)
        yield {
            "id": f"q{index}",
            "question": f"Tell me where {person} {verb}",
            "context": context,
            "answers": {"text": [answer], "answer_start": [start]},
        }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", nargs="?", default=generate_records, help="a file with SQuAD's columns")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    fields = {
        "question": Text(vocab="context"),
        "context": Text(),
        "answers": AnswerSpan(),
        "id": Passthrough(),
    }
    data = SequenceDataModule(args.train, val=0.1, fields=fields, batching=Buckets(max_tokens=1024))
    model = SpanPredictor(len(data.vocab("context")))
    trainer = L.Trainer(max_epochs=args.epochs, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    metrics = trainer.validate(model, data)[0]

    batch = next(iter(data.loader("val")))
    first, last = model.cpu()(batch["question"], batch["context"])[0].argmax(0)
    answer = data.decode(batch["context"]["input_ids"][0, first : last + 1], "context")
    print(f"{batch['id'][0]}: {data.decode(batch['question']['input_ids'][0], 'question')} -> {answer}")
    return metrics


if __name__ == "__main__":
    main()
