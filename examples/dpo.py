"""Train a Hugging Face decoder on packed preference pairs with DPO (Rafailov et al., 2023).

python examples/dpo.py [pairs.jsonl]
"""

import argparse
import copy
from itertools import product

import lightning as L
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from lit_seq import Packing, Preference, SequenceDataModule
from lit_seq.augment import CausalLM
from lit_seq.labels import sum_log_probs


class DPO(L.LightningModule):
    def __init__(self, model_name, beta, learning_rate):
        super().__init__()
        # Both stay in eval mode, because dropout would add noise to their difference.
        self.policy = AutoModelForCausalLM.from_pretrained(model_name)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.beta, self.learning_rate = beta, learning_rate

    def compute_margins(self, batch):
        """Return [pairs]: the reward of the chosen completion minus that of the rejected one."""
        inputs = {key: value for key, value in batch["text"].items() if key != "labels"}
        policy, reference = (
            sum_log_probs(batch, model(**inputs).logits) for model in (self.policy, self.reference)
        )
        chosen, rejected = (self.beta * (policy - reference)).view(-1, 2).unbind(1)
        return chosen - rejected

    def training_step(self, batch):
        return -F.logsigmoid(self.compute_margins(batch)).mean() * batch["loss_weight"]

    def validation_step(self, batch):
        margins = self.compute_margins(batch)
        metrics = {"loss": -F.logsigmoid(margins).mean(), "accuracy": (margins > 0).float().mean()}
        self.log_dict(metrics, batch_size=len(margins), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.policy.parameters(), lr=self.learning_rate)


def generate_pairs():
    """Return pairs that prefer a positive review to a negative one."""
    subjects = ["film", "meal", "hotel", "book", "concert", "service"]
    positive = ["great", "wonderful", "excellent", "superb", "delightful", "very good"]
    negative = ["awful", "terrible", "boring", "dreadful", "disappointing", "very bad"]
    return [
        {"prompt": f"The {subject} was", "chosen": f"{chosen}.", "rejected": f"{rejected}."}
        for subject, chosen, rejected in product(subjects, positive, negative)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", nargs="?", help="records with the columns prompt, chosen and rejected")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Hub id or path")
    parser.add_argument("--val", type=float, default=0.1, help="the fraction of pairs to hold out")
    parser.add_argument("--length", type=int, default=96, help="the number of tokens per row")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    L.seed_everything(args.seed)
    data = SequenceDataModule(
        args.corpus or generate_pairs(),
        args.val,
        fields={"text": Preference(tokenizer=args.model, separator=" ", eos=True, overflow="drop")},
        batching=Packing(length=args.length, max_tokens=args.length),
        augment=[CausalLM()],
    )
    model = DPO(args.model, args.beta, args.learning_rate)
    trainer = L.Trainer(
        max_steps=args.steps, num_sanity_val_steps=0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, data)
    return trainer.validate(model, data)[0]


if __name__ == "__main__":
    main()
