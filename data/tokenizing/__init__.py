"""Tokenizers, and turning documents into tokens."""
