import csv
import json
import os
import random
import tty
from pathlib import Path

import lightning as L
import pytest
from resume.processes import values_of
from resume.runs import QUIET_OPTIONS

from lit_seq import Buckets, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.callbacks import PredictionWriter
from lit_seq.sources import Csv

LINES = [" ".join(f"w{line}.{word}" for word in range(1 + line * 5 % 7)) for line in range(11)]


class Predictor(L.LightningModule):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def predict_step(self, batch, batch_idx):
        return self.function(batch, self.trainer.datamodule.vocab("text"))


def decode_rows(batch, vocab):
    rows = zip(batch["text"]["input_ids"], batch["text"]["attention_mask"], strict=True)
    return [" ".join(vocab.decode(ids[mask].tolist())) for ids, mask in rows]


def run_prediction(directory, function, writer, world_size=1, batching=None):
    path = directory / "in.txt"
    data = SequenceDataModule(path, predict=path, batching=batching or Buckets(14), cache_dir=directory)
    L.Trainer(devices=world_size, callbacks=[writer], **QUIET_OPTIONS).predict(
        Predictor(function), datamodule=data
    )
    return writer.path.read_text(), data.vocab("text")


def write_input(directory, lines):
    (directory / "in.txt").write_text(text := "".join(f"{line}\n" for line in lines))
    return text


@pytest.mark.parametrize(
    ("lines", "world_size"), [(LINES, 2), (LINES[:1], 3)], ids=["11 lines", "dummy batches"]
)
def test_predictions_are_in_input_order_on_every_rank(tmp_path, lines, world_size):
    text = write_input(tmp_path, lines)
    results = values_of(
        world_size, run_prediction, tmp_path, decode_rows, PredictionWriter(tmp_path / "out.txt"), world_size
    )
    assert [written for written, _ in results] == [text] * world_size


def test_empty_lines_are_kept_and_segments_are_joined(tmp_path):
    text = write_input(tmp_path, ["", LINES[3], "", "", " ".join(LINES), LINES[1], ""])
    assert run_prediction(tmp_path, decode_rows, PredictionWriter(tmp_path / "out.txt"))[0] == text


@pytest.mark.parametrize(
    "batching", [Buckets(14), Packing(length=9, max_tokens=18)], ids=["padded", "packed"]
)
def test_per_token_outputs_are_unpadded(tmp_path, batching):
    lines = [*LINES, "", " ".join(LINES)]
    write_input(tmp_path, lines)

    def get_outputs(batch, vocab):
        return {"ids": batch["text"]["input_ids"], "length": batch["meta"]["lengths"]["text"]}

    writer = PredictionWriter(tmp_path / "out.jsonl", per_token="text")
    written, vocab = run_prediction(tmp_path, get_outputs, writer, batching=batching)
    *short, empty, long = map(json.loads, written.splitlines())
    assert short == [{"ids": vocab.encode(line.split()), "length": len(line.split())} for line in LINES]
    assert empty is None
    assert long["ids"] == vocab.encode(lines[-1].split())
    assert sum(long["length"]) == len(long["ids"])


@pytest.mark.parametrize(
    "batching", [Buckets(14), Packing(length=9, max_tokens=18)], ids=["padded", "packed"]
)
def test_per_token_accepts_field_without_input_ids(tmp_path, batching):
    write_input(tmp_path, LINES)
    data = SequenceDataModule(tmp_path / "in.txt", predict=tmp_path / "in.txt", batching=batching)
    data.on_after_batch_transfer = lambda batch, _: batch | {"text": batch["text"]["input_ids"]}
    writer = PredictionWriter(tmp_path / "out.jsonl", per_token="text")
    L.Trainer(callbacks=[writer], **QUIET_OPTIONS).predict(
        Predictor(lambda batch, _: batch["text"]), datamodule=data
    )
    expected = [data.vocab().encode(line.split()) for line in LINES]
    assert list(map(json.loads, writer.path.read_text().splitlines())) == expected


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("options", [{}, {"bos": True, "eos": True}], ids=str)
def test_per_token_outputs_of_overlapping_windows_are_written_once(tmp_path, options, stride):
    write_input(tmp_path, lines := ["a b c d e f g h i j", "a b"])
    source, writer = tmp_path / "in.txt", PredictionWriter(tmp_path / "out.jsonl", per_token="text")
    data = SequenceDataModule(
        source, predict=source, fields={"text": Text(**options)}, batching=Windows(5, 10, stride)
    )
    module = Predictor(lambda batch, _: {"ids": batch["text"]["input_ids"]})
    trainer = L.Trainer(callbacks=[writer], **QUIET_OPTIONS)
    trainer.predict(module, datamodule=data)
    written = writer.path.read_text()
    trainer.predict(
        module, datamodule=SequenceDataModule(source, predict=source, fields={"text": Text(**options)})
    )
    assert written == writer.path.read_text()
    assert len(written.splitlines()) == len(lines)


def test_custom_join_combines_segments(tmp_path):
    write_input(tmp_path, ["a b", "c " * 30])
    writer = PredictionWriter(tmp_path / "out.txt", join=sum)
    assert run_prediction(tmp_path, lambda batch, _: batch["meta"]["lengths"]["text"], writer)[0] == "2\n30\n"


def test_line_break_in_prediction_becomes_space(tmp_path):
    write_input(tmp_path, ["a", "b"])
    written, _ = run_prediction(
        tmp_path, lambda batch, _: ["x\r\ny"] * 2, PredictionWriter(tmp_path / "out.txt")
    )
    assert written == "x y\nx y\n"


@pytest.mark.parametrize(
    ("per_token", "function", "message"),
    [
        (None, lambda batch, _: [1], "one item for each of the 2 entries.* got 1 items"),
        (None, lambda batch, _: batch["loss_weight"], "got a float"),
        ("text", lambda batch, _: batch["text"]["input_ids"][:, :1], r"shape \(2, 3\), got \(2, 1\)"),
        ("txt", lambda batch, _: batch["text"]["input_ids"], "one of 'text', got 'txt'"),
    ],
)
def test_outputs_that_mismatch_batch_raise(tmp_path, per_token, function, message):
    write_input(tmp_path, ["a b c", "d e f"])
    with pytest.raises(ValueError, match=message):
        run_prediction(tmp_path, function, PredictionWriter(tmp_path / "out.txt", per_token))
    assert not (tmp_path / "out.txt").exists()


def test_symlink_target_is_written(tmp_path):
    text = write_input(tmp_path, LINES)
    (link := tmp_path / "link.txt").symlink_to("out.txt")
    run_prediction(tmp_path, decode_rows, PredictionWriter(link))
    assert (link.is_symlink(), (tmp_path / "out.txt").read_text()) == (True, text)


def test_fifo_is_written_and_not_replaced(tmp_path):
    text, source = write_input(tmp_path, LINES), tmp_path / "in.txt"
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        trainer = L.Trainer(callbacks=[PredictionWriter(pipe)], **QUIET_OPTIONS)
        trainer.predict(Predictor(decode_rows), datamodule=SequenceDataModule(source, predict=source))
        assert (pipe.is_fifo(), reader.read()) == (True, text)


def test_open_descriptor_is_appended_to_and_not_replaced(tmp_path):
    text = write_input(tmp_path, LINES)
    (path := tmp_path / "log.txt").write_text("before\n")
    with path.open("a") as file:
        run_prediction(tmp_path, decode_rows, PredictionWriter(f"/dev/fd/{file.fileno()}"))
        file.write("after\n")
    assert path.read_text() == f"before\n{text}after\n"


def predict_records(path, function, source, **options):
    """Write ``function`` of each decoded input row to ``path``."""
    data = SequenceDataModule(options.pop("train", source), predict=source, **options)
    module = Predictor(lambda batch, _: list(map(function, data.decode(batch["text"]["input_ids"]))))
    L.Trainer(callbacks=[PredictionWriter(path)], **QUIET_OPTIONS).predict(module, datamodule=data)


def write_values(directory, path, values):
    """Predict each of ``values`` for one input line, or nothing for None."""
    write_input(directory, ["" if value is None else index for index, value in enumerate(values)])
    predict_records(path, lambda text: values[int(text)], directory / "in.txt")


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_delimited_output_has_one_text_cell_per_row(tmp_path, name, delimiter):
    texts = ["a, b", '"open', "a\tb", "a;=1", "-1", "+2.5e-3", "-", "a=b"]
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1"]
    write_values(tmp_path, tmp_path / name, [*texts, *formulas, None, "x\r=y", [1, "a"], -0.5])
    expected = [*texts, *(f"'{text}" for text in formulas), "", "x =y", '[1, "a"]', "-0.5"]
    with (tmp_path / name).open(newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter, strict=True)) == [[cell] for cell in expected]


def test_json_lines_escape_every_line_break_and_control_code(tmp_path):
    values = ["a\u2028b\x85c\n", None, "\x1b\x7f\x9b=é"]
    write_values(tmp_path, path := tmp_path / "out.jsonl", values)
    lines = path.read_text().splitlines()
    assert list(map(json.loads, lines)) == values
    assert all(map(str.isprintable, lines))


def test_control_codes_are_escaped_on_terminal_but_not_in_file(tmp_path):
    text = "\x1b[2J\x9b\u202eé"
    controller, terminal = os.openpty()
    with os.fdopen(controller, "rb", buffering=0) as reader, os.fdopen(terminal, "wb"):
        tty.setraw(terminal)
        write_values(tmp_path, os.ttyname(terminal), [text])
        assert reader.read(100).decode() == "\\x1b[2J\\x9b\\u202eé\n"
    write_values(tmp_path, tmp_path / "out.txt", [text])
    assert (tmp_path / "out.txt").read_text() == f"{text}\n"


def create_subword_tokenizer(kind):
    tokenizers = pytest.importorskip("tokenizers")
    letters = "abcdefghij"
    if kind == "wordpiece":
        tokens = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.WordPiece(dict(zip(tokens, range(21), strict=True)))
        )
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.decoder = tokenizers.decoders.WordPiece()
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(c, -1.0) for c in f"?▁{letters}"], 0))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["[PAD]"])
    return tokenizer


@pytest.mark.parametrize("function", [str, str.upper])
@pytest.mark.parametrize("tokenizer", [None, "bytes", "chars", "bpe", "wordpiece", "metaspace"])
def test_split_text_is_joined_as_in_input(tmp_path, tokenizer, function):
    lines = ["abcdefghij", "abc defg h ij abcd e f g", "abcd efgh ij"]
    if tokenizer in ("wordpiece", "metaspace"):
        field = Text(tokenizer=create_subword_tokenizer(tokenizer))
    else:
        lines += ["abc日本語 def"]  # a boundary divides the bytes of a character
        field = Text(tokenizer=tokenizer, eos=True, max_size=262 if tokenizer == "bpe" else None)
    text, path = write_input(tmp_path, lines), tmp_path / "out.txt"
    predict_records(path, function, tmp_path / "in.txt", fields={"text": field}, batching=Buckets(5))
    assert path.read_text() == function(text)


@pytest.mark.parametrize("function", [str, str.upper])
def test_overlap_of_windows_is_written_once(tmp_path, function):
    text, path = write_input(tmp_path, ["a b c d e f g h i"]), tmp_path / "out.txt"
    predict_records(path, function, tmp_path / "in.txt", batching=Windows(4, 8, stride=2))
    assert path.read_text() == function(text)


@pytest.mark.parametrize("has_target", [False, True])
def test_tags_of_split_characters_are_joined_with_space(tmp_path, has_target):
    write_input(tmp_path, ["abcdef"])
    Path(train := tmp_path / "train.jsonl").write_text(json.dumps({"text": "abcdef", "tags": ["X"] * 6}))
    fields = {"text": Text(tokenizer="chars")} | ({"tags": Tags()} if has_target else {})
    options = {"train": train, "fields": fields, "batching": Buckets(4)}
    predict_records(
        path := tmp_path / "out.txt", lambda text: " ".join("X" * len(text)), tmp_path / "in.txt", **options
    )
    assert path.read_text() == "X X X X X X\n"


@pytest.mark.parametrize("text", ["\n \n\n", ""])
@pytest.mark.parametrize("tokenizer", [None, "bytes", "bpe"])
def test_input_without_examples_gives_empty_lines(tmp_path, text, tokenizer):
    write_input(tmp_path, LINES)
    (source := tmp_path / "empty.txt").write_text(text)
    (path := tmp_path / "out.txt").write_text("stale\n")
    fields = {"text": Text(tokenizer=tokenizer, eos=True)}
    predict_records(path, str, source, train=tmp_path / "in.txt", fields=fields)
    assert path.read_text() == "\n" * len(text.splitlines())


def predict_empty_lines(directory):
    data = SequenceDataModule(directory / "in.txt", predict=directory / "empty.txt", cache_dir=directory)
    writer = PredictionWriter(directory / "out.txt")
    L.Trainer(devices=2, callbacks=[writer], **QUIET_OPTIONS).predict(Predictor(decode_rows), datamodule=data)
    return writer.path.read_text()


def test_input_without_examples_gives_empty_lines_on_every_rank(tmp_path):
    write_input(tmp_path, LINES)
    (tmp_path / "empty.txt").write_text("\n\n")
    assert values_of(2, predict_empty_lines, tmp_path) == ["\n\n"] * 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(("extension", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_line_n_is_row_n_of_delimited_files(tmp_path, extension, delimiter, has_header, seed):
    rng, paths, expected = random.Random(seed), [tmp_path / f"{name}.{extension}" for name in "ab"], []
    choices = [[], ["", ""], [" ", ""], ["", "1"], ["a b", "2"], ["c\n\nd", "3"], ['"e", f', ""]]
    for path in paths:
        with path.open("w", newline="") as file:
            rows = [[], *rng.sample(choices * 2, 14), []]
            csv.writer(file, delimiter=delimiter).writerows([[], ["text", "id"]] * has_header + rows)
        with path.open(newline="") as file:
            rows = list(csv.reader(file, delimiter=delimiter))[2 * has_header :]
        expected += [" ".join("".join(row[:1]).split()) for row in rows]
    source = paths if has_header else Csv(paths, columns=["text", "id"], delimiter=delimiter)
    predict_records(output_path := tmp_path / "out.txt", str, source)
    assert output_path.read_text().splitlines() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.jsonl": '\n{"text": "a"}\n \n{"text": ""}\n{"text": "b"}\n\n'}, ["", "a", "", "", "b", ""]),
        ({"a.json": '\n[{"text": "a"},\n\n{"text": ""}, {"text": "b"}]\n'}, ["a", "", "b"]),
        ({"a.csv": 'text\na\n\n""\nb\n'}, ["a", "", "", "b"]),
        (
            {"a.csv": "text\n\na\n", "b.txt": "\nb\n", "c.jsonl": '\n{"text": "a"}'},
            ["", "a", "", "b", "", "a"],
        ),
        ({"a.csv": "text,id\n,\n\n"}, ["", ""]),
        ({"a.csv": "\n\n"}, ["", ""]),
        ({"a.jsonl": "\n\n"}, ["", ""]),
        ({"a.fasta": ">1\na\n\n>2\n>3\nb\n"}, ["a", "", "b"]),
    ],
)
def test_empty_rows_of_each_format_get_empty_lines(tmp_path, files, expected):
    write_input(tmp_path, ["a b"])
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    source = [tmp_path / name for name in files]
    fields = {"text": Text(column="sequence" if "a.fasta" in files else "text")}
    predict_records(path := tmp_path / "out.txt", str, source, train=tmp_path / "in.txt", fields=fields)
    assert path.read_text().splitlines() == expected


def test_empty_rows_of_parallel_files_get_empty_lines(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\na\n\nb\n")
    predict_records(path := tmp_path / "out.txt", str, {"text": source})
    assert path.read_text() == "a\n\nb\n"


def predict_split_bytes(directory):
    source, writer = directory / "in.csv", PredictionWriter(directory / "out.csv")
    options = {"fields": {"text": Text(tokenizer="bytes")}, "batching": Buckets(4), "cache_dir": directory}
    data = SequenceDataModule(source, predict=source, **options)
    module = Predictor(lambda batch, _: data.decode(batch["text"]["input_ids"]))
    L.Trainer(devices=2, callbacks=[writer], **QUIET_OPTIONS).predict(module, datamodule=data)
    return list(csv.reader(writer.path.read_text().splitlines()))


def test_two_ranks_keep_empty_rows_and_join_bytes(tmp_path):
    (tmp_path / "in.csv").write_text('id,text\n1,ABCDEFGHIJ\n,\n2,"a, 日本"\n')
    assert values_of(2, predict_split_bytes, tmp_path) == [[["ABCDEFGHIJ"], [""], ["a, 日本"]]] * 2
