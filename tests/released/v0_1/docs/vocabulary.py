from lit_seq.vocab import EOS, VocabularyBuilder, special_tokens

builder = VocabularyBuilder().add([["the", "cat", "sat"], ["the", "dog", "sat"], ["the", "end"]])
vocab = builder.build(specials=special_tokens(eos=True), min_count=2)

assert " ".join(vocab) == "<unk> <pad> </s> the sat"
assert vocab.encode([["the", "cow"], ["sat", EOS]]) == [[3, 0], [4, 2]]
assert vocab.decode([3, 4]) == ["the", "sat"]

from lit_seq.vocab import UNK, Special, Vocabulary, build_vocabulary

custom = build_vocabulary(["a", "b"], [1, 5], specials={Special("pad", "_"): 0, UNK: 3})
assert " ".join(custom) == "_ b a <unk>"

shared = Vocabulary(["a", "<|end|>"], roles={"eos": 1, "pad": 1})  # two roles on one id
assert shared.pad_id == shared.eos_id == 1

from lit_seq.vocab import unknown_stats

stats = unknown_stats(vocab, [["the", "cow"], ["THE", "CAT", "SAT", "DOWN"]])
assert (stats.unknown, stats.total, stats.mostly_unknown) == (5, 6, 1)

vocab.save("vocab.json")
assert Vocabulary.load("vocab.json") == vocab

from pathlib import Path

import torch

from lit_seq.vocab import read_embeddings

Path("glove.txt").write_text("sat 0.5 1.5\nthe 1 2\nmat 3 4\n")
matrix, found = read_embeddings("glove.txt", vocab)
embedding = torch.nn.Embedding.from_pretrained(matrix, freeze=False, padding_idx=vocab.pad_id)
assert matrix[vocab.encode("the")].tolist() == [1, 2] and found.sum() == 2
