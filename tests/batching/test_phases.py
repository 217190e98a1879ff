"""Changes on resume and schedules, without a Trainer."""

import gzip
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batching.phased_runs import SimulatedRun, create_fields, read_tokens, write_corpora
from support import create_tagged_lines, to_comparable

from lit_seq import Buckets, Label, Mixture, Packing, Phase, Preference, SequenceDataModule, Text, Windows
from lit_seq.augment import CausalLM, MaskTokens

MODES = [Buckets(40), Packing(8, 32), Windows(8, 32), Windows(8, 32, concatenate=True)]


@pytest.fixture
def paths():
    return write_corpora({"a": 120, "b": 60, "c": 30})


@pytest.fixture
def create_run(paths):
    """Return a function that starts or resumes a run, with a vocabulary of all of ``paths``."""
    fields = create_fields(paths.values())

    def create(train, checkpoint=None, ranks=1, **settings):
        settings = {
            "fields": fields,
            "batching": Buckets(40),
            "allow_changes": ["train", "batching"],
        } | settings
        return SimulatedRun(SequenceDataModule(train, **settings), ranks, checkpoint=checkpoint)

    return create


def count_by_corpus(steps):
    return Counter(source for step in steps for batch in step for source in batch["meta"]["source"].tolist())


@pytest.mark.parametrize("batching", MODES, ids=repr)
@pytest.mark.parametrize("in_place", [False, True])
def test_appended_records_join_the_rest_of_the_epoch(create_run, paths, batching, in_place):
    expected = Counter(read_tokens(paths["a"], paths["b"]))
    run = create_run(paths["a"], batching=batching)
    counts, checkpoint = run.count_tokens(run.train(9)), run.save()
    if in_place:
        paths["a"].write_text(paths["a"].read_text() + paths["b"].read_text())
    shutil.rmtree("default-cache")
    run = create_run(paths["a"] if in_place else [paths["a"], paths["b"]], checkpoint, 3, batching=batching)
    assert counts + run.count_tokens(run.finish_epoch()) == expected
    assert run.count_tokens(run.finish_epoch()) == expected


@pytest.mark.parametrize("val", [None, 0.2])
def test_files_that_sort_before_the_old_ones_join_the_rest_of_the_epoch(create_run, paths, val):
    directory, counts, checkpoint = Path("parts"), Counter(), None
    directory.mkdir()
    for name, number in (("a", 9), ("b", 10), ("c", 100)):
        shutil.copy(paths[name], directory / f"{number}.txt")
        directory = directory.rename(f"parts-{name}")
        run = create_run(f"{directory}/*.txt", checkpoint, val=val)
        counts += run.count_tokens(run.train(4))
        checkpoint = run.save()
    run = create_run(f"{directory}/*.txt", checkpoint, 2, val=val, allow_changes=[])
    counts += run.count_tokens([*run.finish_epoch(), run.data.val_dataloader()])
    assert counts == Counter(read_tokens(*paths.values()))


def write_records(path, lines):
    """Save ``lines`` in the format of the suffix of ``path``."""
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": lines}), path)
    else:
        path.write_bytes(gzip.compress("".join(f"{line}\n\n" for line in lines).encode()))


@pytest.mark.parametrize(
    ("suffix", "val", "batching"), [(".txt.gz", 0.2, MODES[1]), (".parquet", None, MODES[3])]
)
def test_records_appended_to_any_file_join_the_rest_of_the_epoch(
    create_run, paths, suffix, val, batching, caplog
):
    lines = {name: path.read_text().splitlines() for name, path in paths.items()}
    directory, counts, checkpoint = Path("parts"), Counter(), None
    directory.mkdir()
    settings = {"val": val, "batching": batching}
    for line_counts in ({"b": 20}, {"a": 40, "b": 30}, {"b": 45, "c": 10}, {"a": 120, "b": 60, "c": 30}):
        for name, line_count in line_counts.items():
            write_records(directory / f"{name}{suffix}", lines[name][:line_count])
        run = create_run(f"parts/*{suffix}", checkpoint, **settings)
        counts, checkpoint = counts + run.count_tokens(run.train(2)), run.save()
    expected = run.train(3)
    shutil.rmtree("default-cache")
    run = create_run(f"{directory.rename('moved')}/*{suffix}", checkpoint, allow_changes=[], **settings)
    steps = run.finish_epoch()
    assert to_comparable(steps[:3]) == to_comparable(expected)
    assert counts + run.count_tokens([*steps, run.data.val_dataloader()]) == Counter(
        read_tokens(*paths.values())
    )
    assert "new pass" not in caplog.text


def test_save_before_the_first_step_of_a_change_keeps_the_position(create_run, paths):
    run = create_run(paths["a"])
    counts, state = run.count_tokens(run.train(9)), run.data.state_dict()
    for max_tokens in (80, 60, 60):
        settings = {"batching": Buckets(max_tokens), "allow_changes": ["batching"]}
        data = SequenceDataModule(paths["a"], fields=run.data.fields, **settings)
        data.load_state_dict(state)
        state = data.state_dict()
    assert counts + run.count_tokens([data.train_dataloader()]) == Counter(read_tokens(paths["a"]))


@pytest.mark.parametrize("batching", MODES, ids=repr)
def test_corpora_are_added_removed_renamed_and_restored(create_run, paths, batching):
    counts, checkpoint, moved = Counter(), None, Path("moved.txt")
    for corpora in (
        {"a": "a.txt"},
        {"b": "b.txt", "x": "a.txt", "c": "c.txt"},
        {"a": "a.txt", "c": "c.txt"},
        {"c": "c.txt", "a": "a.txt"},
    ):
        if "b" not in corpora and checkpoint and paths["b"].exists():
            paths["b"].rename(moved)
            shutil.rmtree("default-cache")
        run = create_run(Mixture(corpora), checkpoint, batching=batching)
        counts += run.count_tokens(run.train(4))
        checkpoint = run.save()
    run = create_run(Mixture({"a": "a.txt", "b": moved, "c": "c.txt"}), checkpoint, 2, batching=batching)
    assert counts + run.count_tokens(run.finish_epoch()) == Counter(read_tokens("a.txt", moved, "c.txt"))


def test_rewritten_corpus_starts_a_new_pass_and_the_others_continue(create_run, paths, caplog):
    run = create_run(Mixture(paths))
    seen, checkpoint = run.count_tokens(run.train(12)), run.save()
    paths["b"].write_text("".join(reversed(paths["b"].read_text().splitlines(keepends=True))))
    run = create_run(Mixture(paths), checkpoint)
    expected = Counter(read_tokens(paths["a"], paths["c"])) - seen + Counter(read_tokens(paths["b"]))
    assert run.count_tokens(run.finish_epoch()) == expected
    assert "b: the corpus no longer starts with the checkpoint's examples" in caplog.text


@pytest.mark.parametrize("batching", MODES[:2], ids=repr)
def test_new_weights_apply_at_once_and_even_out_the_repeats(create_run, paths, batching):
    run = create_run(Mixture(paths, [1, 1, 1]), batching=batching)
    counts, checkpoint = run.count_tokens(run.train(25)), run.save()
    run = create_run(Mixture(paths, [2, 1, 5]), checkpoint, batching=batching)
    steps = run.finish_epoch()
    samples = count_by_corpus(steps)
    assert [samples[source] / samples.total() for source in range(3)] == pytest.approx(
        [2 / 8, 1 / 8, 5 / 8], abs=0.02
    )
    counts += run.count_tokens(steps)
    for name, spread in (("a", 0), ("c", 1)):
        values = [counts[token] for token in read_tokens(paths[name])]
        assert min(values) >= 1
        assert max(values) - min(values) == spread


def test_max_passes_covers_all_phases_of_an_epoch(create_run, paths):
    run = create_run(
        Mixture(paths, [1, 1, 1], max_passes=2), phases=[Phase(start_step=30, weights=[1, 1, 9])]
    )
    counts = run.count_tokens(run.finish_epoch())
    assert {counts[token] for token in read_tokens(paths["c"])} == {2}


def test_excluded_corpus_keeps_its_progress_over_epochs(create_run, paths):
    phases = [Phase(start_step=10, weights=[0, 0, 1]), Phase(start_step=30, weights=[1, 0, 0])]
    run = create_run(Mixture(paths), phases=phases)
    steps = run.train(31)
    assert run.epoch >= 2
    counts = run.count_tokens(steps + run.finish_epoch())
    assert {counts[token] for token in read_tokens(paths["a"])} == {1}


def test_phase_at_an_epoch_boundary_has_the_batches_of_its_settings(create_run, paths):
    step_count = len(create_run(paths["a"]).loaders[0])
    run = create_run(paths["a"], phases=[Phase(start_step=step_count, batching=Packing(16, 32))])
    expected = create_run(paths["a"], batching=Packing(16, 32)).loaders[0].batches(1)
    assert [batch["index"].tolist() for batch in run.loaders[0].batches(1)] == [
        batch["index"].tolist() for batch in expected
    ]


@pytest.mark.parametrize("sampled_segments", [2**19, 16])
@pytest.mark.parametrize("batching", MODES[:3], ids=repr)
def test_start_tokens_is_the_first_step_after_that_many_trained_tokens(
    create_run, paths, batching, sampled_segments, monkeypatch
):
    monkeypatch.setattr("lit_seq.batching.phases.token_search._MAX_SAMPLED_SEGMENTS", sampled_segments)
    phases = [Phase(start_tokens=500, batching=Buckets(64)), Phase(start_tokens=2e3, batching=Buckets(32))]
    run = create_run(Mixture(paths), ranks=2, batching=batching, phases=phases, skip_steps=[range(2, 5)])
    token_count = 0
    for step in run.train(36):
        assert step[0]["meta"]["phase"] == (token_count >= 500) + (token_count >= 2000)
        token_count += sum(batch["meta"]["tokens"] for batch in step)
    assert token_count > 2100


@pytest.mark.parametrize("batching", [Windows(16, 48), Buckets(40, by_length=False)], ids=repr)
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_start_tokens_counts_the_tokens_of_a_removed_corpus(create_run, paths, batching, is_scheduled):
    phases, checkpoint, token_count = [Phase(start_tokens=900, batching=Buckets(64))], None, 0
    for names, ranks, step_count in (("abc", 2, 12), ("ac", 1, 5), ("ac", 3, 14)):
        mixture = Mixture({name: paths[name] for name in names})
        schedule = phases if checkpoint or is_scheduled else []
        run = create_run(mixture, checkpoint, ranks, batching=batching, phases=schedule)
        for step in run.train(step_count):
            assert ("batching" in step[0]["meta"]) == (token_count >= 900)
            token_count += sum(batch["meta"]["tokens"] for batch in step)
        checkpoint = run.save()
    assert token_count > 1000


@pytest.mark.parametrize("kind", ["skip", "start_step", "start_tokens"])
def test_added_event_needs_allow_changes_only_if_it_has_passed(create_run, paths, kind):
    run = create_run(paths["c"], ranks=2)
    totals = [sum(batch["meta"]["tokens"] for batch in step) for step in run.train(7)]
    checkpoint, first_valid = run.save(), sum(totals[:-1]) + 1 if kind == "start_tokens" else 7
    assert run.epoch > 0

    def resume(start, **settings):
        if kind == "skip":
            return create_run(paths["c"], checkpoint, skip_steps=[range(start, 9)], **settings)
        return create_run(paths["c"], checkpoint, phases=[{kind: start, "batching": Buckets(64)}], **settings)

    name = "skip_steps" if kind == "skip" else "phases"
    with pytest.raises(ValueError, match=f"other data or settings:\n  {name}"):
        resume(first_valid - 1)
    for run in (resume(first_valid), resume(first_valid - 1, allow_changes=[name])):
        ((batch,),) = run.train(1)
        assert (batch["meta"]["step"], batch["meta"]["phase"]) == (7, kind != "skip")


def test_later_skip_counts_the_steps_of_the_run_with_the_earlier_skip(create_run, paths):
    settings = {"ranks": 2, "augment": [MaskTokens()]}
    expected = create_run(paths["a"], **settings).train(30)
    actual = create_run(paths["a"], skip_steps=[range(3, 6), (8, 22)], **settings).train(13)
    for key in ("key", "position"):  # they seed the masks and the dropout
        assert [to_comparable([batch["meta"][key] for batch in step]) for step in actual] == [
            to_comparable([batch["meta"][key] for batch in step])
            for step in expected[:3] + expected[6:11] + expected[25:]
        ]


def test_dropped_example_is_not_repeated_when_it_fits_again(create_run, paths):
    phases = [Phase(start_step=8, batching=Buckets(6)), Phase(start_step=12, batching=Buckets(50))]
    run = create_run(paths["a"], fields=create_fields([paths["a"]], overflow="drop"), phases=phases)
    assert run.count_tokens(run.finish_epoch()) == Counter(read_tokens(paths["a"]))


def test_rest_of_a_split_example_has_an_end_label_only_at_its_end():
    lines = [{"text": line} for line in create_tagged_lines([40] * 12)]
    phases = [Phase(start_step=10, batching=Packing(16, 32))]
    fields = {"text": Text(bos=True, eos=True)}
    data = SequenceDataModule(lines, fields=fields, batching=Buckets(16), phases=phases, augment=[CausalLM()])
    labels = Counter()
    for batch in data.iterate_batches("train"):
        ids = batch["text"]["labels"][:, 1:]
        labels.update(ids[ids >= 0].tolist())
    assert sorted(labels.values()) == [1] * 480 + [12]


RECORD_SETTINGS = {
    "two fields": ({"query": Text(), "answer": Text()}, Buckets(40), Buckets(90)),
    "unique_by": (
        {"query": Text(), "group": Label()},
        *(Buckets(None, n, unique_by="group") for n in (4, 6)),
    ),
    "gather": ({"query": Text()}, *(Buckets(None, n, batches_per_gather=2) for n in (3, 5))),
    "pairs": (
        {"pair": Preference(column="query", chosen="answer", rejected="group")},
        Buckets(64),
        Packing(32, 64),
    ),
}


@pytest.mark.parametrize("name", RECORD_SETTINGS)
def test_each_record_once_with_other_fields(name):
    fields, *modes = RECORD_SETTINGS[name]
    records = [
        {"query": "q " * (1 + n % 7), "answer": "a " * (1 + n % 5), "group": f"g{n % 11}"} for n in range(90)
    ]
    counts, checkpoint = Counter(), None
    for batching, record_count in zip(modes, (70, 90), strict=True):
        data = SequenceDataModule(
            records[:record_count], fields=fields, batching=batching, allow_changes=["train", "batching"]
        )
        run = SimulatedRun(data, 2, checkpoint=checkpoint)
        steps = run.finish_epoch() if checkpoint else run.train(3)
        counts.update(
            index for step in steps for batch in step for index in batch["index"].tolist() if index >= 0
        )
        checkpoint = run.save()
    assert counts == dict.fromkeys(range(90), 2 if name == "pairs" else 1)


def test_large_corpus_continues_from_cached_arrays(monkeypatch):
    monkeypatch.setattr("lit_seq.loading.dataset._CACHE_THRESHOLD", 0)
    Path("lines.txt").write_text(
        "a\nb c\n" * 40_000
    )  # several blocks of the bitmap, and pools of a grid's size
    phases = [Phase(start_step=4, batching=Packing(64, 8192)), Phase(start_step=9, batching=Buckets(9000))]
    epochs = []
    for _ in range(2):
        loader = SequenceDataModule("lines.txt", batching=Buckets(8192), phases=phases).loader("train")
        epochs.append([index for batch in loader for index in batch["index"].tolist()])
        monkeypatch.setattr("lit_seq.batching.phases.prefix_draws.EpochPrefix.count_draws", None)
    assert epochs[0] == epochs[1]
    assert sorted(epochs[0]) == list(range(80_000))


def test_checkpoint_without_corpus_lengths_continues_only_unchanged_corpora(create_run, paths, caplog):
    run = create_run(Mixture(paths, temperature=1))
    counts, checkpoint = run.count_tokens(run.train(9)), run.save()
    del checkpoint["data"]["first_phase"]
    checkpoint["data"]["version"] = 2
    run = create_run(Mixture(paths), checkpoint, batching=Packing(16, 32))
    assert counts + run.count_tokens(run.finish_epoch()) == Counter(read_tokens(*paths.values()))
    SequenceDataModule(
        "a.txt", fields=run.data.fields, batching=Buckets(40), allow_changes=["train"]
    ).load_state_dict(checkpoint["data"])
    assert "The epoch restarts: a checkpoint of an earlier release" in caplog.text


def test_order_after_a_change_is_pinned(create_run, paths):
    phases = [Phase(start_step=9, weights=[1, 1, 3]), Phase(start_step=15, batching=Packing(8, 16))]
    steps = create_run(Mixture(paths), phases=phases).train(17)
    assert [step[0]["index"].tolist() for step in steps[14:]] == [[5, 8, 48, 119], [95, 3, 6, 26], [40, 3]]


@pytest.mark.parametrize(
    ("create_settings", "error", "message"),
    [
        (lambda: Phase(batching=Buckets()), ValueError, "Exactly one of `Phase.start_step` and"),
        (
            lambda: Phase(start_step=-1, weights=[1]),
            ValueError,
            "`Phase.start_step` must be an integer of at least 0",
        ),
        (lambda: Phase(start_step=1), ValueError, "`Phase.weights` or `Phase.batching` must be set"),
        (lambda: Phase(start_step=1, batching=512), TypeError, "`Phase.batching` must be Buckets"),
        (lambda: {"phases": Phase(start_step=1, weights=[1])}, TypeError, "`phases` must be a list"),
        (
            lambda: {"phases": [{"start_step": 2, "weights": [1]}] * 2},
            ValueError,
            r"ascending .* got \[2, 2\]",
        ),
        (
            lambda: {"phases": [Phase(start_step=1, weights={"x": 1})]},
            ValueError,
            r"one value for each of \['a'\]",
        ),
        (lambda: {"phases": [Phase(start_step=1, weights=[0])]}, ValueError, "at least one value above 0"),
        (
            lambda: {"phases": [Phase(start_step=1, weights=[1])], "train": "a.txt"},
            ValueError,
            "must be a Mixture",
        ),
        (lambda: {"skip_steps": [1200, 1400]}, ValueError, "ranges of one or more .* got the item 1200"),
        (lambda: {"skip_steps": [range(5, 5)]}, ValueError, r"got the item range\(5, 5\)"),
    ],
)
def test_invalid_schedule_raises(create_settings, error, message):
    with pytest.raises(error, match=message):
        SequenceDataModule(**{"train": Mixture({"a": "a.txt"})} | create_settings())


def test_phase_that_does_not_suit_the_data_raises_before_the_first_step(create_run, paths):
    phases = [Phase(start_step=10**6, batching=Buckets(4))]
    with pytest.raises(ValueError, match="must have at most 4 tokens"):
        create_run(paths["a"], fields={"text": Text(overflow="error")}, phases=phases)
