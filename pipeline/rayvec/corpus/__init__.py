"""Preparing a corpus (start at `prepare.py`), and streaming it to the trainers."""
