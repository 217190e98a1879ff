from pathlib import Path

from hydra import compose, initialize_config_module
from hydra.utils import instantiate

Path("corpus.txt").write_text("to be or not to be\n")
with initialize_config_module("lit_seq.conf", version_base="1.3"):
    config = compose("lit_seq", ["data.train=corpus.txt", "batching=packing", "augment=causal"])
data = instantiate(config.data)
assert data.vocab("text").decode([3, 4]) == ["be", "to"]

from lit_seq.conf import collect_arguments, resolve

assert resolve({"a": 2, "b": "${a}", "c": "${lit_seq.calc:'${a} * 3'}"}) == {"a": 2, "b": 2, "c": 6}


class Tagger:
    def __init__(self, width, **kwargs):
        self.config = collect_arguments(locals())


assert Tagger(64, layers=2).config == {"width": 64, "layers": 2}
