"""Options: `sections.py` declares them, `given.py` validates what a user gave, and `resolving.py`
makes a `Config` of that, once for a command."""
