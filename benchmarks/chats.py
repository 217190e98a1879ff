"""Time the build of chats with tool calls against TRL's preparation of the same file."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Comparison, read_decompressed, time_functions
from lit_seq import SequenceDataModule, Text

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = {"type": "object", "properties": {"value": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "submit", "parameters": PARAMETERS}}]


def create_chat(record: dict[str, str], has_tools: bool) -> dict:
    """Return a GSM8K ``record`` as a chat. With ``has_tools``, the assistant submits its result in a call."""
    messages: list[dict] = [
        {"role": "user", "content": record["question"]},
        {"role": "assistant", "content": record["answer"]},
    ]
    if not has_tools:
        return {"messages": messages}
    function = {"name": "submit", "arguments": {"value": record["answer"].split()[-1]}}
    messages[1]["tool_calls"] = [{"type": "function", "function": function}]
    messages += [{"role": "tool", "content": "correct"}, {"role": "assistant", "content": "Done."}]
    return {"messages": messages, "tools": TOOLS}


def compare_build(path: Path, workload: str) -> Comparison:
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = (
        Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**sizes))
    config = trl.SFTConfig(
        str(path.parent),
        use_cpu=True,
        bf16=False,
        report_to="none",
        assistant_only_loss=True,
        max_length=None,
    )
    sample = datasets.Dataset.from_list([json.loads(path.read_text().partition("\n")[0])])
    trainer = trl.SFTTrainer(model, config, train_dataset=sample, processing_class=tokenizer)

    def build_store() -> int:
        with tempfile.TemporaryDirectory() as cache_dir:
            fields = {"text": Text(tokenizer=tokenizer, column="messages", chat=True)}
            data = SequenceDataModule(path, fields=fields, cache_dir=cache_dir)
            return data.store("train").info["fields"]["text"]["tokens"]

    def prepare_dataset() -> None:
        with tempfile.TemporaryDirectory() as cache_dir:
            dataset = datasets.Dataset.from_json(str(path), cache_dir=cache_dir)
            # The constructor calls this. Its other work does not depend on the data, so it is not timed.
            trainer._prepare_dataset(dataset, tokenizer, config, False, None, "train")

    times = time_functions(build_store, prepare_dataset, repeats=2)
    return Comparison(workload, "TRL SFTTrainer", "tokens", build_store(), *times, 3)


def run_suite(corpora_dir: Path) -> Iterator[Comparison]:
    records = list(map(json.loads, read_decompressed(corpora_dir / "gsm8k/train.jsonl.gz").splitlines()))
    for workload, has_tools in (("Chats, GSM8K", False), ("Chats with tool calls, GSM8K", True)):
        with tempfile.TemporaryDirectory() as temp_dir:
            path = Path(temp_dir, "chats.jsonl")
            path.write_text("".join(f"{json.dumps(create_chat(each, has_tools))}\n" for each in records))
            yield compare_build(path, workload)
