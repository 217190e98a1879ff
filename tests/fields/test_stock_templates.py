"""The stock chat templates of the installed trl package, against transformers and their training variants."""

import importlib.util
import re
from itertools import compress, groupby
from pathlib import Path

import pytest
from building import fit_fields, read_rows

from lit_seq import Chat, Text

if (TRL := importlib.util.find_spec("trl")) is None:
    pytest.skip("trl is not installed", allow_module_level=True)
DIRECTORY = Path(TRL.origin).with_name("chat_templates")
FAST_NAMES = ("qwen3", "gptoss", "deepseekv3", "phi3", "olmo3_think")
NAMES = [
    pytest.param(path.stem, marks=() if path.stem in FAST_NAMES else pytest.mark.slow)
    for path in sorted(DIRECTORY.glob("*.jinja"))
    if not path.stem.endswith("_training")
]
THINKING_PREFIX = re.compile(r"^(<think>|<\|channel>thought)\s*")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "x"}},
    "required": [],
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "INPUT0", "parameters": PARAMETERS}}]


def create_records(wrap):
    """Return chats in which the assistant writes each OUTPUT, and the other roles each INPUT."""

    def create_message(role, text, **keys):
        return {"role": role, "content": wrap(text), **keys}

    first, second = create_message("user", "INPUT1"), create_message("user", "INPUT2")
    answers = [create_message("assistant", f"OUTPUT{index}") for index in (1, 2)]
    thoughts = [each | {"reasoning_content": f"OUTPUT{index}"} for index, each in enumerate(answers, 3)]
    records = [
        {"text": [first, answers[0], second, answers[1]]},
        {"text": [answers[0], second, answers[1]]},
        {"text": [create_message("system", "INPUT3"), first, thoughts[0], second, thoughts[1]]},
    ]
    for arguments in ({"city": "OUTPUT5"}, '{"city": "OUTPUT5"}'):
        call = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": arguments}}
        result = create_message("tool", "INPUT4", name="f", tool_call_id="abcdefghi")
        messages = [first, create_message("assistant", "", tool_calls=[call]), result, answers[1]]
        records.append({"text": messages, "tools": TOOLS})
    return records


@pytest.fixture(scope="module")
def tokenizer():
    """One token for each character, so that masks are exact."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    characters = sorted(set("".join(path.read_text() for path in DIRECTORY.glob("*.jinja"))))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def apply_template(tokenizer, template, record):
    """Return the ids and the mask of generation tags, or None if the template cannot render ``record``."""
    try:
        result = tokenizer.apply_chat_template(
            record["text"],
            tools=record.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask="endgeneration" in template,
        )
    except Exception:
        return None
    return result if "OUTPUT2" in tokenizer.decode(result["input_ids"]) else None


def decode_spans(tokenizer, ids, mask):
    """Return the text of each span, without whitespace and the opening tag of reasoning, which varies."""
    groups = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    texts = [tokenizer.decode([index for index, _ in group]) for scored, group in groups if scored]
    return [THINKING_PREFIX.sub("", text.strip()) for text in texts]


@pytest.mark.parametrize("name", NAMES)
def test_text_matches_transformers_and_loss_covers_only_assistant(tokenizer, name):
    template = (DIRECTORY / f"{name}.jinja").read_text()
    candidates = create_records(str) + create_records(lambda text: [{"type": "text", "text": text}])
    references = [apply_template(tokenizer, template, record) for record in candidates]
    records = list(compress(candidates, references))
    _, store = fit_fields({"text": Text(tokenizer=tokenizer, chat=Chat(template=template))}, records)
    variant_path = DIRECTORY / f"{name}_training.jinja"
    masks = read_rows(store, layer="scored")
    for record, reference, ids, mask in zip(
        records, filter(None, references), read_rows(store), masks, strict=True
    ):
        assert ids == reference["input_ids"]
        labels = tokenizer.decode(list(compress(ids, mask)))
        assert re.findall(r"(?:IN|OUT)PUT\d", labels) == re.findall(r"OUTPUT\d", tokenizer.decode(ids))
        if "assistant_masks" not in reference and variant_path.exists():
            reference = apply_template(tokenizer, variant_path.read_text(), record)
        if reference and "assistant_masks" in reference and reference["input_ids"] == ids:
            expected = decode_spans(tokenizer, ids, reference["assistant_masks"])
            assert decode_spans(tokenizer, ids, mask) == expected
