"""The table of --attributes. `cells` reads it, `key` finds its column of tokens, and `table` makes
each other cell an attribute of its row's token."""
