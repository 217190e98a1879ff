import pytest


@pytest.mark.slow
def test_adapter_reduces_validation_loss(run_example, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    tokenizer = transformers.ByT5Tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    transformers.set_seed(0)
    for each in (tokenizer, transformers.LlamaForCausalLM(config)):
        each.save_pretrained(tmp_path / "model")
    before, after = run_example("lora_chat", "--model", tmp_path / "model", "--length", 512, "--steps", 60)
    assert after < 0.6 * before
