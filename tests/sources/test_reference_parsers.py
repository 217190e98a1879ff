"""Compare the readers with Python's `csv` and `json` on seeded random files."""

import csv
import json
import random
from pathlib import Path

import pytest
from sources.sample_files import patch_chunk_bytes, read_rows_once, write_file

from lit_seq.sources import Csv, TextColumn, as_source

FRAGMENTS = [*'ab é猫😀,;|\t""\n\\\u2028', "ab\0", "NA", "null", "007", "1e3", "2020-01-01", '""']
NUMBERS = ["0", "-7", "12000000000", "2.5", "2.50", "1.0", "1E-7", "9007199254740993", "1" * 25]


def generate_text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(7)))


def read_in_random_chunks(rng, spec, *columns):
    with patch_chunk_bytes(rng.choice([7, 64, 1 << 20])):
        return read_rows_once(spec, *columns)


@pytest.mark.parametrize("seed", range(60))
def test_csv_cells_and_lines_match_python_csv(seed):
    rng = random.Random(seed)
    names, delimiter = [f"c{index}" for index in range(rng.randint(2, 5))], rng.choice(",;|\t")
    rows = [rng.sample([*(generate_text(rng) for _ in names[1:]), "x"], len(names)) for _ in range(30)]
    options = {
        "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "lineterminator": rng.choice(["\n", "\r\n"]),
    }
    has_header = rng.random() < 0.5
    with Path("a.csv").open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        csv.writer(file, delimiter=delimiter, **options).writerows([names] * has_header + rows)
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        records = [(reader.line_num - "".join(row).count("\n"), row) for row in reader][has_header:]
    columns = rng.sample(names, rng.randint(1, len(names)))
    expected = [("a.csv", line, *(row[names.index(name)] for name in columns)) for line, row in records]
    source = Csv("a.csv") if has_header else Csv("a.csv", names, delimiter=delimiter)
    assert read_in_random_chunks(rng, source, *columns) == expected


@pytest.mark.parametrize("seed", range(40))
def test_json_values_match_python_json(seed):
    rng = random.Random(seed)
    lines = []
    for _ in range(30):
        record = {
            "text": generate_text(rng),
            "words": [generate_text(rng) for _ in range(rng.randrange(3))],
            "pair": {
                "id": rng.randint(-(2**63), 2**63 - 1),
                "score": rng.uniform(-1, 1) * 10 ** rng.randint(-9, 9),
            },
            "unread": rng.choice([None, 1, "a", [{}]]),
        }
        lines.append(json.dumps(dict(rng.sample(list(record.items()), 4)), ensure_ascii=rng.random() < 0.5))
    content = rng.choice(["\n".join(lines), "\r\n\r\n".join(lines), f"[{','.join(lines)}]"])
    expected = [(each["text"], each["words"], *each["pair"].values()) for each in map(json.loads, lines)]
    rows = read_in_random_chunks(rng, write_file("a.json", content), "text", "words", "pair.id", "pair.score")
    assert [row[2:] for row in rows] == expected


@pytest.mark.parametrize("seed", range(30))
def test_numbers_in_text_column_match_python_json(seed):
    rng = random.Random(seed)
    literals = rng.sample([*NUMBERS, '"a"'], 3)
    lines = [f'{{"text": {literal}}}' for literal in rng.choices(literals, k=40)]
    content = rng.choice(["\n".join(lines), f"[{','.join(lines)}]"])
    expected = [json.loads(line, parse_int=str, parse_float=str)["text"] for line in lines]
    with patch_chunk_bytes(rng.choice([64, 1 << 20])):
        chunks = as_source(write_file("a.json", content)).read([TextColumn("text")])
        assert [text for chunk in chunks for text in chunk.table[0].cast("string").to_pylist()] == expected
