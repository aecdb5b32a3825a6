"""The top layer of input: what lines and rows stand for. See `base.Meaning` and its subclasses."""
