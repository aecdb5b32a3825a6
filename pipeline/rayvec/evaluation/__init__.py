"""Scoring a model on analogies, rated pairs, sessions or edges. Start at `evaluator.py`."""
