"""Graphs. `edges` reads them, from tables or from the lines that `layout` and `adjacency` take
apart. `ends` finds an edge's two columns, with what `names` makes of a header."""
