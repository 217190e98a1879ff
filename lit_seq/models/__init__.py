"""The LightningModules that the ``lit-seq`` commands train and predict with."""

from lit_seq.models.hf.base import HFModel
from lit_seq.models.hf.classification import HFClassifier, HFTagger
from lit_seq.models.hf.export import export_model
from lit_seq.models.hf.language_models import HFCausalLM, HFMaskedLM, HFSeq2SeqLM
from lit_seq.models.hf.lora import Lora
from lit_seq.models.predictor import Predictor
from lit_seq.models.reference import ReferenceModel

__all__ = [
    "HFCausalLM",
    "HFClassifier",
    "HFMaskedLM",
    "HFModel",
    "HFSeq2SeqLM",
    "HFTagger",
    "Lora",
    "Predictor",
    "ReferenceModel",
    "export_model",
]
