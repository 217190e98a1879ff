"""Fine-tune a classifier or a tagger with ``datasets`` and the Hugging Face Trainer, as its examples do."""

import argparse
import re
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers


def read_conll(path: str) -> datasets.Dataset:
    blocks = re.split(r"\n\s*\n", Path(path).read_text("utf-8").strip())
    sentences = [[line.split("\t") for line in block.split("\n")] for block in blocks]
    return datasets.Dataset.from_list(
        [{"words": [row[0] for row in rows], "tags": [row[-1] for row in rows]} for rows in sentences]
    )


def find_spans(tags: list[str]) -> set[tuple[int, int, str]]:
    """Return the start, end and type of each span of IOB ``tags``, by the rules of ``conlleval``."""
    spans: list[list] = []
    for index, tag in enumerate(tags):
        if tag[0] == "I" and spans and spans[-1][1:] == [index, tag[2:]]:
            spans[-1][1] += 1
        elif tag != "O":
            spans.append([index, index + 1, tag[2:]])
    return set(map(tuple, spans))


def prepare_classification(arguments, tokenizer):
    data = datasets.load_dataset("csv", data_files={"train": arguments.train, "test": arguments.test})
    class_ids = {name: index for index, name in enumerate(sorted(set(data["train"]["category"])))}

    def encode(batch):
        return {
            **tokenizer(batch["text"], truncation=True),
            "label": [*map(class_ids.get, batch["category"])],
        }

    def count_matches(predicted, expected):
        return [(is_correct, 1) for is_correct in predicted == expected]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=len(class_ids)
    )
    return (
        data.map(encode, batched=True),
        model,
        transformers.DataCollatorWithPadding(tokenizer),
        count_matches,
    )


def prepare_tagging(arguments, tokenizer):
    data = datasets.DatasetDict(train=read_conll(arguments.train), test=read_conll(arguments.test))
    names = sorted({tag for tags in data["train"]["tags"] for tag in tags})

    def encode(batch):
        encoded = tokenizer(batch["words"], truncation=True, is_split_into_words=True)
        labels = []
        for row, tags in enumerate(batch["tags"]):
            word_ids = encoded.word_ids(row)
            pairs = zip([None, *word_ids], word_ids, strict=False)
            labels.append([-100 if word in (None, last) else names.index(tags[word]) for last, word in pairs])
        return {**encoded, "labels": labels}

    def count_matches(predicted, expected):
        counts = []
        for rows in zip(predicted, expected, strict=True):
            first, second = (find_spans([names[index] for index in row[rows[1] != -100]]) for row in rows)
            counts.append((2 * len(first & second), len(first) + len(second)))
        return counts

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        arguments.model, num_labels=len(names)
    )
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    return data.map(encode, batched=True), model, collator, count_matches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["classifier", "tagger"])
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    for name in ("--seed", "--epochs", "--batch-size"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--learning-rate", type=float, required=True)
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], required=True)
    arguments = parser.parse_args()

    transformers.set_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prepare = prepare_classification if arguments.task == "classifier" else prepare_tagging
    data, model, collator, count_matches = prepare(arguments, tokenizer)
    settings = transformers.TrainingArguments(
        "trained",
        seed=arguments.seed,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=arguments.batch_size,
        train_sampling_strategy="group_by_length",
        learning_rate=arguments.learning_rate,
        warmup_steps=0.1,
        weight_decay=0.01,
        bf16=arguments.precision == "bf16-mixed",
        use_cpu=not torch.cuda.is_available(),
        save_steps=10**9,  # only at the end
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, data_collator=collator, train_dataset=data["train"])
    trainer.train()
    outputs = trainer.predict(data["test"])
    # The score is a ratio of sums over the examples, so resampling them gives its standard error.
    counts = np.array(count_matches(outputs.predictions.argmax(-1), outputs.label_ids), dtype=float)
    sums = np.random.default_rng(0).choice(counts, (1000, len(counts))).sum(1)
    score, margin = counts[:, 0].sum() / counts[:, 1].sum(), 1.96 * (sums[:, 0] / sums[:, 1]).std()
    print(f"test/score {score:.4f} margin {margin:.4f}")


if __name__ == "__main__":
    main()
