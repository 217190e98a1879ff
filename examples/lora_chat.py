"""Fine-tune a chat model with LoRA to call tools, on generated chats that are packed into rows.

python examples/lora_chat.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import random

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lit_seq import Chat, Packing, SequenceDataModule, Text
from lit_seq.augment import CausalLM

# SmolLM2's own template omits tools. With a model such as Qwen3, chat=True is enough.
TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content | default('') }}
    {%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
TOOLS = [{"name": "weather", "parameters": ["city"]}, {"name": "timer", "parameters": ["minutes"]}]
CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Delhi", "Paris", "Tokyo", "Quito"]


def generate_chat(rng):
    city, number = rng.choice(CITIES), rng.randint(1, 99)
    question, name, arguments, result = rng.choice(
        [
            (f"Weather in {city}?", "weather", {"city": city}, f"{number} F"),
            (f"Wake me in {number} minutes.", "timer", {"minutes": number}, "set"),
        ]
    )
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages, "tools": TOOLS}


class LoraChatModel(L.LightningModule):
    def __init__(self, model_name, learning_rate):
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        self.model = get_peft_model(
            model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        ).train()
        self.learning_rate = learning_rate

    def training_step(self, batch):
        return self.model(**batch["text"]).loss * batch["loss_weight"]

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch["text"]).loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(
            [each for each in self.parameters() if each.requires_grad], self.learning_rate
        )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or path")
    parser.add_argument("--length", type=int, default=256, help="the number of tokens per row")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    rng = random.Random(0)
    chats = [generate_chat(rng) for _ in range(204)]
    data = SequenceDataModule(
        train=chats[4:],
        val=chats[:4],
        fields={"text": Text(tokenizer=args.model, column="messages", chat=Chat(template=TEMPLATE))},
        batching=Packing(length=args.length, max_tokens=args.length),
        augment=[CausalLM()],
    )
    model = LoraChatModel(args.model, args.learning_rate)
    trainer = L.Trainer(
        max_steps=args.steps, num_sanity_val_steps=0, logger=False, enable_checkpointing=False
    )
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.print(f"validation loss: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
