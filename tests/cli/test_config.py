from importlib.resources import files
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError
from released.scenarios import preserve_global_state

from lit_seq import SequenceDataModule
from lit_seq.augment import MaskTokens, RandomizeTokens
from lit_seq.cli.config_validation import validate_config
from lit_seq.cli.run_settings import flatten_settings
from lit_seq.conf import collect_arguments, resolve

CONFIG_DIRECTORY = Path(str(files("lit_seq.conf")))
CONFIG_PATHS = sorted(
    str(path.relative_to(CONFIG_DIRECTORY).with_suffix(""))
    for path in CONFIG_DIRECTORY.rglob("*.yaml")
    if not path.stem.startswith(("hf_", "saved_run", "export"))  # test_pretrained.py runs these
)
CORPUS_FILES = {
    "corpus.txt": "a b c\n",
    "ids.txt": "1 2 3\n",
    "table.csv": "text,label\na b c,yes\n",
    "tree.conllu": "1\ta\ta\tDET\t_\t_\t0\troot\t_\t_\n\n",
    "pairs.csv": "prompt,chosen,rejected\na,b,c\n",
    "genes.fasta": ">one\nACG\n",
}
# The overrides that a config file requires in order to be instantiated.
REQUIRED_OVERRIDES = {
    "data/base": ["data.train=corpus.txt"],
    "data/text": ["data.train=corpus.txt"],
    "data/ids": ["data.train=ids.txt", "data.fields.text.size=4"],
    "data/mixture": ["data.train.corpora={one: corpus.txt, two: ids.txt}", "data.train.temperature=2"],
    "data/translation": ["data.train={source: corpus.txt, target: ids.txt}", "augment=seq2seq"],
    "data/tagging": ["data.train=tree.conllu", "augment=[]"],
    "data/classification": ["data.train=table.csv", "augment=[]"],
    "data/fasta": ["data.train=genes.fasta"],
    "data/token_file": [
        "data.train={path: ids.txt, dtype: uint8, separator: 10}",
        "data.fields.text.size=256",
    ],
    "data/mapped": ["data.train={source: corpus.txt, function: {path: builtins.dict}, version: 1}"],
    "data/filtered": ["data.train={source: corpus.txt, function: {path: builtins.len}, version: 1}"],
    "data/preference": ["data.train=pairs.csv", "augment=causal"],
    "field/ids": ["data.fields.extra.size=4"],
    "callbacks/token_budget": ["callbacks.token_budget.max_tokens=2e9"],
    "trainer/gpu": ["trainer.accelerator=cpu"],
    "predict": ["checkpoint=last.ckpt", "input=corpus.txt"],
    "evaluate": ["checkpoint=last.ckpt"],
    "model/custom": ["model._target_=lightning.LightningModule"],
}


def compose_config(*overrides, name="lit_seq"):
    with initialize_config_module("lit_seq.conf", version_base="1.3"):
        return compose(name, list(overrides))


@pytest.mark.parametrize("path", CONFIG_PATHS)
@preserve_global_state()
def test_packaged_config_composes_and_instantiates(path):
    for name, text in CORPUS_FILES.items():
        Path(name).write_text(text)
    group, _, option = path.rpartition("/")
    name = "lit_seq" if group else option
    selection = {"": [], "hydra": [], "field": [f"+field@data.fields.extra={option}"]}.get(
        group, [f"{group}={option}"]
    )
    train_overrides = (
        []
        if name in ("predict", "evaluate")
        else ["data.train=corpus.txt"] * (group != "data") + ["run_dir=run"]
    )
    config = compose_config(*selection, *train_overrides, *REQUIRED_OVERRIDES.get(path, []), name=name)

    validate_config(config, name)
    instances = instantiate(config, _convert_="all")
    keys_by_group = {"augment": f"data.augment.{option}", "callbacks": f"callbacks.{option}"}
    keys_by_group |= {"batching": "data.batching", "field": "data.fields.extra"}
    node = OmegaConf.select(config, keys_by_group.get(group, group if group in config else "trainer"))
    assert type(instantiate(node, _convert_="all")).__name__ == node._target_.rpartition(".")[2]
    if group in ("data", "batching"):
        data = instances["data"]
        assert isinstance(data, SequenceDataModule)
        batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
        assert batch["meta"]["targets"] > 0


def instantiate_transforms(*overrides):
    return list(instantiate(compose_config(*overrides).data.get("augment", {}), _convert_="all").values())


def test_augment_override_selects_orders_configures_and_removes_transforms():
    first, second = instantiate_transforms("augment=[randomize,mask]", "data.augment.mask.ratio=0.3")
    assert (type(first), type(second), second.ratio) == (RandomizeTokens, MaskTokens, 0.3)
    assert list(map(type, instantiate_transforms("augment=[mask,randomize]"))) == [
        MaskTokens,
        RandomizeTokens,
    ]
    assert list(map(type, instantiate_transforms("augment=[mask,randomize]", "~data.augment.mask"))) == [
        RandomizeTokens
    ]
    assert instantiate_transforms("augment=[]") == []


def test_max_epochs_disables_default_max_steps():
    assert compose_config().trainer.max_steps == 200
    assert compose_config("trainer.max_epochs=3").trainer.max_steps == -1


def resolve_expression(expression):
    return resolve({"value": f"${{lit_seq.calc:'{expression}'}}"}).value


@pytest.mark.parametrize("container", [dict, OmegaConf.create])
def test_resolve_leaves_input_unchanged(container):
    unresolved = {"a": 2, "b": "${a}", "c": "${lit_seq.calc:'${a} * 3'}", "nested": {"d": ["${c}"]}}
    config = container(unresolved)
    for _ in range(2):
        assert OmegaConf.to_container(resolve(config)) == {"a": 2, "b": 2, "c": 6, "nested": {"d": [6]}}
    assert OmegaConf.to_container(OmegaConf.create(config)) == unresolved


def test_resolve_of_readonly_subconfig_reads_parent_keys():
    config = OmegaConf.create({"a": 2, "part": {"b": "${a}"}}, flags={"readonly": True})
    assert OmegaConf.to_container(resolve(config.part)) == {"b": 2}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 + 3 * -4", -10),
        ("7 / 2", 3.5),
        ("7 // 2 + 7 % 2", 4),
        ("2 ** 10", 1024),
        ("3e-4 * sqrt(4)", 6e-4),
        ("max(1, ceil(2.1), round(1.6))", 3),
        ("1 if 2 >= 3 else 0", 0),
    ],
)
def test_calc_returns_value_and_type_of_expression(expression, expected):
    assert (resolve_expression(expression), type(resolve_expression(expression))) == (
        expected,
        type(expected),
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('open("created", "w")', "is not arithmetic"),
        ('__import__("os").mkdir("created")', "is not arithmetic"),
        ("(1).real", "is not arithmetic"),
        ('"a" * 3', "is not arithmetic"),
        ("width * 2", "width is not arithmetic"),
        ("abs", "abs is not arithmetic"),
        ("1 << 2", "is not arithmetic"),
        ("1 is 1", "is not arithmetic"),
        ("1 or 2", "is not arithmetic"),
        ("1; 2", "invalid syntax"),
        ("round(1, -9)", "takes 1 positional argument"),
        ("2 ** 1025", "at most 2 \\*\\* 1024"),
        ("9 ** 9 ** 9", "at most 2 \\*\\* 1024"),
        ("1 / 0", "division by zero"),
        ("1 +", "invalid syntax"),
        pytest.param("1+" * 300 + "1", "at most 500 characters", id="long"),
    ],
)
def test_calc_rejects_unsupported_expression(expression, message):
    with pytest.raises(InterpolationResolutionError, match=message):
        resolve_expression(expression)
    assert not Path("created").exists()


def test_collect_arguments_flattens_kwargs_without_mutating_input():
    arguments = {"self": object(), "cls": int, "__class__": int, "a": 1, "b": 0, "kwargs": {"b": 2, "c": [3]}}
    assert collect_arguments(arguments) == {"a": 1, "b": 2, "c": [3]}
    assert list(arguments) == ["self", "cls", "__class__", "a", "b", "kwargs"]


def test_collect_arguments_error_names_unsupported_argument():
    with pytest.raises(TypeError, match=r"`dtype` must be .* got torch\.float32"):
        collect_arguments({"kwargs": {"dtype": torch.float32}})


@pytest.mark.parametrize(("model", "is_same_run"), [("transformer", True), ("hf_causal", False)])
def test_token_budget_replaces_other_limits_and_identifies_schedule(model, is_same_run):
    overrides = f"model={model}", "++model.name=any", "+callbacks=token_budget"
    configs = [compose_config(*overrides, f"callbacks.token_budget.max_tokens={n}") for n in (1e6, 2e6)]
    assert (configs[0].trainer.max_steps, configs[0].trainer.max_epochs) == (-1, None)
    first, second = (flatten_settings(OmegaConf.to_container(each, resolve=True)) for each in configs)
    assert (first == second) == is_same_run
