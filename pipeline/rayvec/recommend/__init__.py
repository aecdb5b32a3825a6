"""Recommending the next item of a history: the ranking, its fitting, and its recall."""
