"""Tokenizers and their adapters, special-token templates and chat templates."""
