"""Write a trained model as a directory that ``transformers`` loads without lit_seq."""

import os
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from lit_seq.attention import find_text_models
from lit_seq.core.atomic_directory import create_staging_directory, remove_stale_directories
from lit_seq.fields import FieldEncoders, TextEncoder
from lit_seq.fields.token_field import TokenEncoder
from lit_seq.fields.tokenization.pretrained import import_hf_module, load_backend
from lit_seq.models.hf.classification import get_class_settings

_NAMED_ROLES = ("bos", "eos", "unk", "pad", "mask")


def export_model(module: nn.Module, encoders: FieldEncoders, output_dir: str | os.PathLike[str]) -> None:
    """Save the ``transformers`` model in ``module`` with its tokenizer, chat template and class names.

    LoRA adapters are merged into the saved weights. ``module`` is unchanged.

    Args:
        module: A module that contains one trainable ``transformers`` model, such as an `HFModel`.
        encoders: The fitted fields with which it was trained: ``data.pipeline.encoders``.
        output_dir: A directory that is empty or does not exist. It gets ``config.json`` only when it is
            complete.

    Raises:
        ValueError: There is no such model or no Hugging Face tokenizer, or ``output_dir`` contains files.
    """
    path = Path(output_dir).resolve()
    remove_stale_directories(path)  # of a killed export
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise ValueError(f"`output_dir` must be a new or empty directory, got {path}. Choose another.")
    model = _find_trained_model(module)
    texts = [each for each in encoders.values() if isinstance(each, TokenEncoder) and each.has_tokenizer]
    if not texts:
        raise ValueError(f"A field must have a Hugging Face tokenizer, got none among {list(encoders)}.")
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    has_tags = any(encoder.follows for encoder in encoders.values())
    tokenizer = _create_tokenizer(texts[0], is_causal, has_tags)
    model = deepcopy(model)
    if hasattr(model, "merge_and_unload"):
        model = model.merge_and_unload()
    targets = [each for each in encoders.values() if each.role == "target" and each.is_categorical]
    if len(targets) == 1 and len(targets[0].vocabulary) == model.config.num_labels:
        model.config.update(get_class_settings(targets[0]))
    # An existing directory is not replaced, because it may be a mount point or the working directory.
    with create_staging_directory(path) as directory:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        for file in directory.glob("*.safetensors"):  # they are created readable only by their owner
            shutil.copymode(directory / "config.json", file)
        for file in sorted(directory.iterdir(), key=lambda each: each.name == "config.json"):
            file.rename(path / file.name)


def _find_trained_model(module: nn.Module) -> Any:
    """Return the model in ``module``, which must have all its trainable parameters."""
    trainable = {parameter for parameter in module.parameters() if parameter.requires_grad}
    models = find_text_models(module)
    if not models or not trainable <= set(models[0].parameters()):
        raise ValueError(
            f"{type(module).__name__} must have all its trainable weights in one `transformers` model, got "
            f"{'additional weights' if models else 'no such model'}. Use its checkpoint instead."
        )
    return models[0]


def _create_tokenizer(encoder: TokenEncoder[Any], is_causal: bool, has_tags: bool) -> Any:
    """Return a tokenizer that gives the ids of ``encoder``. A prompt (``is_causal``) gets no end token."""
    state, roles = encoder.fitted_state, encoder.vocabulary.roles
    if "files" in state:
        tokenizer = deepcopy(encoder.tokenizer.backend)
    else:
        backend = load_backend(state["json"])
        if has_tags and hasattr(backend.pre_tokenizer, "add_prefix_space"):
            backend.pre_tokenizer.add_prefix_space = True  # as each word was tokenized, the first one too
        if isinstance(encoder, TextEncoder):
            _apply_field_settings(backend, encoder, is_causal)
        tokens = {f"{role}_token": backend.id_to_token(roles[role]) for role in _NAMED_ROLES if role in roles}
        tokenizer = import_hf_module("transformers").PreTrainedTokenizerFast(
            tokenizer_object=backend,
            model_max_length=state["limit"],
            model_input_names=["input_ids", *["token_type_ids"] * bool(state["types"]), "attention_mask"],
            truncation_side="left" if encoder.truncate_left else "right",
            split_special_tokens=state["plain_specials"],
            **tokens | state.get("named_tokens", {}),
        )
    tokenizer.chat_template = _get_chat_template(encoder)
    return tokenizer


def _get_chat_template(encoder: TokenEncoder[Any]) -> Any:
    """Return the template that training used, with the values of its additional variables as defaults."""
    if not (isinstance(encoder, TextEncoder) and encoder.field.chat):
        return encoder.fitted_state["chat_template"]
    chat = encoder.field.chat_settings
    defaults = "".join(
        f"{{% set {name} = {name} | default({value!r}) %}}"
        for name, value in dict(chat.template_kwargs).items()
    )
    template = encoder.fitted_state["chat_template"]
    if chat.template:  # Jinja source, or the name of one of the tokenizer's templates
        templates = template if isinstance(template, dict) else {"default": template}
        template = templates.get(chat.template, chat.template)
    if isinstance(template, str):
        return defaults + template
    return {name: defaults + source for name, source in template.items()}


def _apply_field_settings(backend: Any, encoder: TextEncoder, is_causal: bool) -> None:
    """Make ``backend`` normalize the text and add the special tokens as the field does."""
    tokenizers, field, state = import_hf_module("tokenizers"), encoder.field, encoder.fitted_state
    steps = filter(None, [field.normalize, "Lowercase" if field.lowercase else None])
    if normalizers := [getattr(tokenizers.normalizers, step)() for step in steps]:
        backend.normalizer = tokenizers.normalizers.Sequence(
            [*normalizers, *filter(None, [backend.normalizer])]
        )
    prefix, suffix = list(encoder.prefix), [] if is_causal else list(encoder.suffix)
    original = state["pair" if field.is_pair else "single"]
    if field.chat or (prefix, suffix) == (original[0], original[-1]):
        return
    infix = state["pair"][1]
    single = [*map(str, prefix), "$A", *map(str, suffix)]
    pair = [*map(str, prefix), "$A", *map(str, infix), "$B:1", *(f"{index}:1" for index in suffix)]
    special_tokens = [
        {"id": str(index), "ids": [index], "tokens": [backend.id_to_token(index)]}
        for index in {*prefix, *infix, *suffix}
    ]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, special_tokens)
