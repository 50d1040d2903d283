"""Hugging Face models in and out, without transformers."""
