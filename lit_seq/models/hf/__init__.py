"""LightningModules for pretrained ``transformers`` models. The library is imported on first use."""
