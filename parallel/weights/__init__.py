"""Gives a rank's stages their memory, and keeps them in step across ranks."""
