"""The commands that read a corpus. Each resolves a `Request`, holds its `Output`, and works."""
