# Small enough to train on a laptop in seconds. The task is inferred from the fields and the objective.
_target_: lit_seq.models.ReferenceModel
width: 64
layers: 2
heads: 2
dropout: 0.1
learning_rate: 0.003
warmup_steps: 50  # then the learning rate decays with the inverse square root of the step
weight_decay: 0.01
