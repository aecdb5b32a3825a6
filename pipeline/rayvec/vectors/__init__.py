"""Trained vectors: queries, evaluation and file formats. Nothing here starts Ray."""
