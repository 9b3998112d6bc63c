"""Decides which of a model's layers are quantised, for `quantize_` and the command alike."""
