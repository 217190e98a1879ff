"""Tag parts of speech with a BiLSTM over words and their characters.

python examples/tagger.py train.conllu test.conllu
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lit_seq import Buckets, Chars, SequenceDataModule, Tags, Text
from lit_seq.augment import WordDropout
from lit_seq.ops import lengths_from_padding


def pack_batch(padded, lengths):
    return pack_padded_sequence(padded, lengths.cpu(), batch_first=True, enforce_sorted=False)


class Tagger(L.LightningModule):
    def __init__(self, word_vocab, char_vocab, tag_vocab, hidden_size=64):
        super().__init__()
        self.word_embedding = nn.Embedding(len(word_vocab), hidden_size)
        self.char_embedding = nn.Embedding(len(char_vocab), hidden_size // 2, padding_idx=char_vocab.pad_id)
        self.char_lstm = nn.LSTM(hidden_size // 2, hidden_size, bidirectional=True)
        self.lstm = nn.LSTM(3 * hidden_size, 2 * hidden_size, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.output = nn.Linear(4 * hidden_size, len(tag_vocab))
        nn.init.normal_(self.word_embedding.weight, std=0.1)

    def forward(self, batch):
        """Return the logits, [sentences, words, tags]."""
        lengths = batch["meta"]["lengths"]["form"]
        words = pack_batch(batch["form"]["input_ids"], lengths)
        chars = pack_batch(batch["chars"], lengths).data
        word_lengths = lengths_from_padding(chars, self.char_embedding.padding_idx)
        _, (char_features, _) = self.char_lstm(pack_batch(self.char_embedding(chars), word_lengths))
        inputs = self.dropout(torch.cat([self.word_embedding(words.data), *char_features], -1))
        states, _ = pad_packed_sequence(self.lstm(words._replace(data=inputs))[0], batch_first=True)
        return self.output(self.dropout(states))

    def training_step(self, batch):
        return F.cross_entropy(self(batch).mT, batch["upos"]) * batch["loss_weight"]

    def test_step(self, batch):
        is_correct = self(batch).argmax(-1) == batch["upos"]
        self.log("upos", is_correct[batch["form"]["attention_mask"]].float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", help="a treebank in CoNLL-U")
    parser.add_argument("test", help="a treebank in CoNLL-U")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        train=args.train,
        test=args.test,
        fields={"form": Text(lowercase=True), "chars": Chars(max_chars=20), "upos": Tags()},
        batching=Buckets(max_tokens=400),
        augment=[WordDropout(alpha=1.0)],  # replaces rare words, so the model must use characters
    )
    model = Tagger(data.vocab("form"), data.vocab("chars"), data.vocab("upos"))
    trainer = L.Trainer(max_epochs=args.epochs, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    return trainer.test(model, data)[0]


if __name__ == "__main__":
    main()
