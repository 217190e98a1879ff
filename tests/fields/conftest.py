import functools

import pytest


@pytest.fixture(scope="session")
def load_tokenizer():
    """Load a tokenizer from the Hugging Face Hub, once. Tests must not mutate the result."""
    transformers = pytest.importorskip("transformers")

    @functools.cache
    def load_cached(name, **options):
        try:
            return transformers.AutoTokenizer.from_pretrained(name, **options)
        except OSError as error:
            pytest.skip(f"cannot fetch {name}: {error}")

    return load_cached
