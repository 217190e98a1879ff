from pathlib import Path

import pytest

from lit_seq import SequenceDataModule


@pytest.fixture
def store_paths():
    Path("train.txt").write_text("a b c\nd e\n")
    Path("val\x1b[2J.txt").write_text("a\n")
    data = SequenceDataModule("train.txt", "val*.txt")
    return data.store("train").path, data.store("val").path


def find_entry_line(store_path, output):
    (line,) = (line for line in output.splitlines() if line.startswith(store_path.name[:12]))
    return line


def test_list_prints_size_and_escaped_source_file_of_each_store(run_cli, store_paths):
    output = run_cli("cache")
    train, val = (find_entry_line(path, output) for path in store_paths)
    assert "B  " in train
    assert "2 examples  text" in train
    assert train.endswith("train.txt")
    assert val.endswith(r"val\x1b[2J.txt")
    assert "3 entries" in output
    assert "0 entries" in run_cli("cache", "--cache-dir", "elsewhere")


def test_verify_reports_store_with_flipped_bit(run_cli, get_cli_error, store_paths):
    assert run_cli("cache", "verify").count(" ok\n") == 3
    array_path = next(
        path for path in store_paths[1].iterdir() if path.suffix != ".json" and path.stat().st_size
    )
    content = array_path.read_bytes()
    array_path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    suggested_command = get_cli_error("cache", "verify").partition("lit-seq ")[2]
    assert suggested_command == f"cache remove {store_paths[1].name[:12]}"
    run_cli(*suggested_command.split())
    assert run_cli("cache", "verify").count(" ok\n") == 2


def test_remove_deletes_only_selected_entries(run_cli, get_cli_error, store_paths):
    assert "either keys or --all" in get_cli_error("cache", "remove")
    assert "'nothing', which matches 0" in get_cli_error("cache", "remove", store_paths[0].name, "nothing")
    assert "4 or more characters" in get_cli_error("cache", "remove", store_paths[0].name[:3])
    assert [path.exists() for path in store_paths] == [True, True]
    run_cli("cache", "remove", store_paths[0].name[:6])
    assert [path.exists() for path in store_paths] == [False, True]
    run_cli("cache", "remove", "--all")
    assert "0 entries" in run_cli("cache")
    assert Path("train.txt").exists()
