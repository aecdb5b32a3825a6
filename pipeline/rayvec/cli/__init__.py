"""The `rayvec` command. Each verb imports what it needs only when it runs."""
