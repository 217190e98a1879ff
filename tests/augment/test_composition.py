from dataclasses import dataclass, fields
from importlib.resources import files

import pytest
import torch
from augment.batches import (
    FIRST_ID,
    MASK,
    UNK,
    VOCAB,
    VOCAB_SIZE,
    FakeFieldSpec,
    build_batch,
    build_pipeline,
    generate_texts,
    get_labels,
    passes_chi_squared,
    repeat_id_range,
    split_segments,
)
from hydra.utils import instantiate
from omegaconf import OmegaConf

from lit_seq import augment
from lit_seq.augment import (
    CausalLM,
    Chain,
    CorruptSpans,
    DeleteTokens,
    DetectReplaced,
    InfillSpans,
    MaskSpans,
    MaskTokens,
    Objective,
    OneOf,
    RandomizeTokens,
    Schedule,
    SeqToSeq,
    ShuffleTokens,
    SwapField,
    Transform,
    TransformPipeline,
    WordDropout,
)
from lit_seq.augment.frame_masking import FrameMasking
from lit_seq.core.types import IGNORE
from lit_seq.vocab import Vocabulary


def create_replacer(token, ratio=1.0, **options):
    return RandomizeTokens(ratio, (token, token + 1), **options)


def transform_ids(*transforms, rows=None, **options):
    return build_pipeline(*transforms)(build_batch(rows or repeat_id_range(3000, 4), **options))["text"][
        "input_ids"
    ]


def test_transforms_apply_in_order():
    assert transform_ids(create_replacer(900), create_replacer(901)).unique().tolist() == [901]


def test_chain_with_p_applies_all_members_to_that_fraction_of_segments():
    ids = transform_ids(Chain([create_replacer(900), create_replacer(901, 0.5)], p=0.3))
    changed = (ids >= 900).all(1)
    assert changed.equal((ids >= 900).any(1))
    assert changed.equal((ids == 901).sum(1) == 2)
    assert passes_chi_squared([changed.sum(), (~changed).sum()], [0.3, 0.7])


def test_one_of_selects_one_member_per_segment_by_weight():
    ids = transform_ids(
        OneOf(
            [
                create_replacer(900),
                create_replacer(901),
                OneOf([create_replacer(902), create_replacer(903)]),
                create_replacer(904),
            ],
            [1, 3, 4, 0],
        )
    )
    assert (ids == ids[:, :1]).all()
    assert ids.min() == 900
    assert passes_chi_squared(ids[:, 0].bincount()[900:], [1, 3, 2, 2])


@pytest.mark.parametrize("second", [create_replacer(901, 0.5), WordDropout(0.5), create_replacer(901, p=0.5)])
def test_two_transforms_select_tokens_independently(second):
    first = create_replacer(900, p=0.5) if second.p < 1 else create_replacer(900, 0.5)
    assert (transform_ids(first, second) == 900).float().mean() == pytest.approx(0.25, abs=0.02)


def test_stream_is_independent_of_other_transforms_and_container_type():
    batch, mask = build_batch(generate_texts(30)), OneOf([MaskTokens(p=0.9), MaskSpans()])
    configs = [
        mask,
        [OneOf([WordDropout(), create_replacer(900)]), RandomizeTokens(), mask],
        {"noise": WordDropout(), "removed": None, "any name": mask},
    ]
    labels = [
        TransformPipeline(config, {"text": FakeFieldSpec()}, {"text": VOCAB})(batch)["text"]["labels"]
        for config in configs
    ]
    assert labels[0].equal(labels[1])
    assert labels[0].equal(labels[2])


def test_two_fields_sample_independently_and_target_counts_sum():
    batch = build_batch(repeat_id_range(5, 40))
    batch["other"], batch["meta"]["lengths"]["other"] = batch["text"], batch["meta"]["lengths"]["text"]
    transform = build_pipeline(
        MaskTokens(0.5, field="text"), Chain([MaskTokens(0.5)], field="other"), other=FakeFieldSpec()
    )
    result = transform(batch)
    assert not result["text"]["labels"].equal(result["other"]["labels"])
    assert transform.count_targets_by_replay(batch) == 200


@pytest.mark.parametrize(
    ("transforms", "noisy_splits", "labeled_splits"),
    [
        ([WordDropout(0.5), MaskTokens()], ["train"], ["train", "val", "test"]),
        ([Chain([WordDropout(0.5), MaskTokens(splits="test")], splits=["predict"])], ["predict"], ["test"]),
    ],
)
def test_transforms_apply_only_in_their_splits(transforms, noisy_splits, labeled_splits):
    transform = build_pipeline(*transforms)
    for split in ("train", "val", "test", "predict"):
        text = transform(build_batch(repeat_id_range(4, 20), split=split))["text"]
        assert bool((text["input_ids"] == UNK).any()) == (split in noisy_splits)
        assert ("labels" in text) == transform.has_objective(split) == (split in labeled_splits)
        assert "labels" in text or not (text["input_ids"] == MASK).any()


@dataclass(frozen=True)
class ShiftIds(Transform):
    def apply(self, tokens, context):
        shift = tokens.segments.spread(context.integers("shift", -2, 3))
        return tokens.rewrite(tokens.editable, tokens.clean + shift)


@dataclass(frozen=True)
class LabelEvenIds(Objective):
    def apply(self, tokens, context):
        return tokens.label(tokens.clean % 2 == 0, tokens.clean)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_custom_rewrite_changes_objective_labels(layout):
    batch = build_pipeline(ShiftIds(), CausalLM(), layout=layout)(build_batch([[UNK, 60, 64]] * 500, layout))
    rows = torch.tensor(split_segments(batch))
    assert rows.unique(dim=0).tolist() == [[UNK, 60 + shift, 64 + shift] for shift in range(-2, 3)]
    assert torch.tensor(get_labels(batch))[:, 1:].equal(rows[:, 1:])


def test_custom_objective_without_count_targets_is_replayed():
    transform, batch = build_pipeline(LabelEvenIds()), build_batch([[60, 61, 62], [64]])
    assert transform.count_targets("train", {"text": None}, batch["meta"]["key"], torch.zeros(2)) is None
    assert transform.count_targets_by_replay(batch) == 3


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda tokens: tokens.ids, "must return Tokens, got Tensor"),
        (lambda tokens: tokens.label(tokens.scored, tokens.clean), "must subclass Objective"),
        (lambda tokens: tokens.delete(tokens.ids == 60), "changes` must be 'length'"),
        (lambda tokens: tokens.reorder(tokens.ids * 0), "changes` must be 'order'"),
    ],
)
def test_undeclared_change_in_custom_transform_raises(apply, message):
    class CustomTransform(Transform):
        def apply(self, tokens, context):
            return apply(tokens)

    with pytest.raises(TypeError, match=message):
        transform_ids(CustomTransform(), rows=[[60, 61]])


def test_transforming_batch_twice_raises():
    transform = build_pipeline(MaskTokens())
    with pytest.raises(ValueError, match="already transformed"):
        transform(transform(build_batch(generate_texts(3))))


VOCAB_WITHOUT_SPECIALS = Vocabulary(["a", "b"])
TAGS_SPEC = FakeFieldSpec("target", "text", pad=IGNORE)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: MaskTokens(1.5), r"MaskTokens.ratio` must be in \[0, 1\], got 1.5"),
        (lambda: RandomizeTokens((0.1, 0.2, 0.3)), "RandomizeTokens.ratio` must be a number or"),
        (lambda: MaskTokens(mask_share=0.9, random_share=0.2), "must sum to at most 1"),
        (lambda: MaskTokens(p=-1), "MaskTokens.p` must be in"),
        (lambda: MaskTokens(splits=["valid"]), "MaskTokens.splits` must be one of"),
        (lambda: Schedule(0.3, 0.1, 0), "Schedule.steps"),
        (lambda: MaskSpans(distribution="normal"), "MaskSpans.distribution"),
        (lambda: InfillSpans(mean_length=0.5), "InfillSpans.mean_length"),
        (lambda: RandomizeTokens(ids="zipf"), "RandomizeTokens.ids"),
        (lambda: RandomizeTokens(ids=(9, 3)), "RandomizeTokens.ids"),
        (lambda: WordDropout(0.1, alpha=1), "ratio` must be None when `alpha` is set"),
        (lambda: WordDropout(alpha=0), "WordDropout.alpha"),
        (lambda: ShuffleTokens(1.5), "ShuffleTokens.distance"),
        (lambda: OneOf([]), "at least one"),
        (lambda: OneOf([CausalLM()], [1, 2]), "OneOf.weights` must be 1 finite"),
        (lambda: build_pipeline(MaskTokens(), vocab=VOCAB_WITHOUT_SPECIALS), "needs a 'mask' token"),
        (lambda: build_pipeline(InfillSpans(), vocab=VOCAB_WITHOUT_SPECIALS), "needs a 'mask' token"),
        (lambda: build_pipeline(WordDropout(), vocab=VOCAB_WITHOUT_SPECIALS), "needs a 'unk' token"),
        (lambda: build_pipeline(CorruptSpans(), vocab=VOCAB_WITHOUT_SPECIALS), "needs sentinel tokens"),
        (
            lambda: build_pipeline(RandomizeTokens(ids="unigram"), vocab=VOCAB_WITHOUT_SPECIALS),
            "needs token counts",
        ),
        (lambda: build_pipeline(RandomizeTokens(), vocab=None), "has no vocabulary"),
        (lambda: build_pipeline(create_replacer(VOCAB_SIZE)), "must be within the 1,000 ids"),
        (lambda: build_pipeline(create_replacer(FIRST_ID - 1)), "not special"),
        (lambda: build_pipeline(MaskTokens(field="txt")), r"one of the text fields \['text'\], got 'txt'"),
        (
            lambda: build_pipeline(MaskTokens(), other=FakeFieldSpec()),
            "MaskTokens.field` must be one of the text fields",
        ),
        (lambda: build_pipeline(SeqToSeq()), "SeqToSeq.target` must be one of"),
        (lambda: build_pipeline(DeleteTokens(), tags=TAGS_SPEC), "would misalign the tags in 'tags'"),
        (lambda: build_pipeline(CorruptSpans(), tags=TAGS_SPEC), "would misalign the tags"),
        (lambda: build_pipeline(InfillSpans(), layout="packed"), "does not support Packing"),
        (lambda: build_pipeline(CorruptSpans(), layout="packed"), "does not support Packing"),
        (lambda: build_pipeline(SwapField(), layout="packed"), "does not support Packing"),
        (lambda: build_pipeline(MaskTokens(), MaskSpans()), "choose between them with OneOf"),
        (lambda: build_pipeline(OneOf([MaskTokens(), CausalLM()])), "label types differ"),
        (lambda: build_pipeline(CausalLM(), ShuffleTokens()), "Put ShuffleTokens first"),
        (lambda: build_pipeline(DetectReplaced(), WordDropout()), "Put WordDropout first"),
        (lambda: build_pipeline(DeleteTokens(), InfillSpans()), "Put InfillSpans first"),
    ],
)
def test_invalid_configuration_raises_value_error(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


@pytest.mark.parametrize("transforms", [[MaskTokens], "mask", {"mask": {"ratio": 0.1}}])
def test_non_transform_entry_raises_type_error(transforms):
    with pytest.raises(TypeError, match="`augment` must contain transforms"):
        TransformPipeline(transforms, {"text": FakeFieldSpec()}, {})


def test_every_transform_has_config_with_its_defaults():
    configured_classes = set()
    for path in (files("lit_seq.conf") / "augment").iterdir():
        assert path.read_text().startswith(f"# @package data.augment.{path.stem}\n")
        config = OmegaConf.load(path)
        transform = instantiate(config)
        transform_class = type(transform)
        assert set(config) - {"_target_"} == {field.name for field in fields(transform_class)}
        assert transform == transform_class(splits=transform_class.default_splits)
        configured_classes.add(transform_class)
    exported = [getattr(augment, name) for name in augment.__all__]
    assert configured_classes == {
        member
        for member in exported
        if isinstance(member, type) and issubclass(member, Transform | FrameMasking)
    } - {Transform, Objective}


def test_two_transforms_round_counts_independently():
    ids = transform_ids(create_replacer(900, 0.5), create_replacer(901, 0.5), rows=repeat_id_range(4000, 1))
    assert passes_chi_squared([(ids == token).sum() for token in (FIRST_ID, 900, 901)], [1, 1, 2])


def test_label_field_is_target_only_in_splits_with_objective():
    transform = build_pipeline(SeqToSeq(), reply=FakeFieldSpec())
    assert [transform.get_label_field(split, "text") for split in ("train", "predict")] == ["reply", "text"]


def test_rewrite_preserves_earlier_noise():
    assert transform_ids(create_replacer(900), ShiftIds(), rows=[[60, 64]] * 50).unique().tolist() == [900]


def test_field_without_targets_gets_dummy_label_when_another_has_targets():
    batch, other = build_batch(repeat_id_range(1, 4)), build_batch([[UNK] * 4])
    batch["other"], batch["meta"]["lengths"]["other"] = other["text"], other["meta"]["lengths"]["text"]
    result = build_pipeline(MaskTokens(field="text"), MaskTokens(field="other"), other=FakeFieldSpec())(batch)
    assert [int((result[name]["labels"] != IGNORE).sum()) for name in ("text", "other")] == [1, 1]
