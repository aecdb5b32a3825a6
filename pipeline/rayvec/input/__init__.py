"""Users' input, read in three layers. Start at `reader.py`, which joins them.

`bytes` unpacks and decodes files. `tables` turns each format into Arrow batches. `meaning` takes
those batches, or plain text, as sentences, events, edges or attributes.
"""
