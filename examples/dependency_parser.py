"""Parse dependencies with biaffine attention, and decode projective trees with Eisner's algorithm.

python examples/dependency_parser.py train.conllu test.conllu
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lit_seq import Buckets, Chars, Numbers, SequenceDataModule, Text
from lit_seq.augment import WordDropout
from lit_seq.ops import is_punctuation, lengths_to_mask, stripe


@torch.inference_mode(False)
@torch.enable_grad()
def eisner(scores, lengths):
    """Return each sentence's highest-scoring projective tree in which the root has one dependent.

    Args:
        scores: [sentences, dependent, head]. Position 0 is the root.
        lengths: [sentences]: the number of words, without the root.

    Returns:
        [sentences, dependent]: each word's head, and 0 for the root and for padding.
    """
    scores = scores.detach().float().clone().requires_grad_()
    arcs = scores[:, 1:, 1:].permute(2, 1, 0)
    # Both charts are [head, other endpoint, sentence]. An incomplete span has an arc between its endpoints.
    complete, incomplete = torch.zeros_like(arcs), torch.zeros_like(arcs)

    def reduce_max(first, second):
        return (first + second).max(1).values.T

    for w in range(1, len(arcs)):  # all n spans of width w at once
        n = len(arcs) - w
        inner_scores = reduce_max(stripe(complete, n, w), stripe(complete, n, w, (w, 1)))
        incomplete.diagonal(w).copy_(inner_scores + arcs.diagonal(w))
        incomplete.diagonal(-w).copy_(inner_scores + arcs.diagonal(-w))
        right = reduce_max(stripe(incomplete, n, w, (0, 1)), stripe(complete, n, w, (1, w), vertical=True))
        left = reduce_max(stripe(incomplete, n, w, (w, 0)), stripe(complete, n, w, vertical=True))
        complete.diagonal(w).copy_(right)
        complete.diagonal(-w).copy_(left)

    right_scores = complete[:, lengths - 1, range(len(lengths))]
    tree_scores = scores[:, 1:, 0] + (complete[:, 0] + right_scores).T
    tree_scores = tree_scores.where(lengths_to_mask(lengths, len(arcs)), -torch.inf)
    # The gradient of the best tree's score is 1 at its arcs, so no backpointers are needed.
    return torch.autograd.grad(tree_scores.max(1).values.sum(), scores)[0].argmax(-1)


class Parser(L.LightningModule):
    def __init__(self, word_vocab, char_vocab, hidden_size=128):
        super().__init__()
        self.word_embedding = nn.Embedding(len(word_vocab), hidden_size // 2)
        self.char_embedding = nn.Embedding(len(char_vocab), hidden_size // 4, padding_idx=char_vocab.pad_id)
        self.char_conv = nn.Conv1d(hidden_size // 4, hidden_size // 2, 3, padding=1)
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers=2, dropout=0.3, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.projection = nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.biaffine = nn.Linear(hidden_size, hidden_size)
        self.register_buffer("punctuation", torch.tensor([is_punctuation(char) for char in char_vocab]))
        nn.init.normal_(self.word_embedding.weight, std=0.1)

    def forward(self, batch):
        """Return the arc scores, [sentences, dependent, head]."""
        chars, lengths = batch["chars"].flatten(0, 1), batch["meta"]["lengths"]["form"].cpu()
        char_mask = (chars != self.char_embedding.padding_idx)[:, None]
        char_features = self.char_conv(self.char_embedding(chars).mT).relu() * char_mask
        words = self.word_embedding(batch["form"]["input_ids"])
        inputs = self.dropout(torch.cat([words, char_features.amax(-1).view_as(words)], -1))
        packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        dependents, heads = F.leaky_relu(self.projection(self.dropout(states))).chunk(2, -1)
        scores = self.biaffine(dependents) @ heads.mT
        return scores.where(batch["form"]["attention_mask"][:, None], -torch.inf)

    def training_step(self, batch):
        return F.cross_entropy(self(batch).mT, batch["head"]) * batch["loss_weight"]

    def test_step(self, batch):
        is_correct = eisner(self(batch), batch["meta"]["lengths"]["form"] - 1) == batch["head"]
        is_word, chars = batch["head"] >= 0, batch["chars"]
        punctuation = (self.punctuation[chars] | (chars == self.char_embedding.padding_idx)).all(-1)
        for name, mask in {"uas": is_word, "uas_without_punctuation": is_word & ~punctuation}.items():
            accuracy = is_correct[mask].sum() / mask.sum().clamp(min=1)
            self.log(name, accuracy, batch_size=mask.sum(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3, betas=(0.9, 0.9))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a treebank in CoNLL-U")
    parser.add_argument("test", help="a treebank in CoNLL-U")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=args.train,
        test=args.test,
        fields={
            # The start token is the root, so a head is an index into the row. Rows must not be split.
            "form": Text(lowercase=True, bos=True),
            "chars": Chars(max_chars=20),
            "head": Numbers(),
        },
        batching=Buckets(max_tokens=400),
        augment=[WordDropout(alpha=1.0)],
    )
    model = Parser(data.vocab("form"), data.vocab("chars"))
    trainer = L.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]


if __name__ == "__main__":
    main()
