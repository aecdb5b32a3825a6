"""A trained model: its rows and tokens, search among them, and its files. See `trained.py`."""
