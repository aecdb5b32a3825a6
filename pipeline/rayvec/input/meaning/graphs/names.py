"""What the names of a graph's columns tell: which are an edge's ends, and of what kinds."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

# A first end's name, with the names that its second end may have.
_DIRECTED = {
    **dict.fromkeys(["source", "src", "origin"], "target tgt trg dst dest destination"),
    **{"from": "to", "start": "end", "subject": "object", "sender": "receiver recipient"},
}
# People disagree on these pairs' direction. So as a table's first two, they keep its order.
_UNDIRECTED = {
    **{"head": "tail", "h": "t", "u": "v", "left": "right", "parent": "child", "citing": "cited"},
    **{"follower": "followed followee following", "user": "item movie product"},
    **{"1": "2", "0": "1", "a": "b"},
}
_PAIRS = _DIRECTED | _UNDIRECTED
_SIBLINGS = {"0": "2", "1": "03", "a": "c"}  # beside these, a pair is part of a series
_ANY_NODE = {"id", "ids", "node", "nodes", "vertex", "entity", "key", "index", "idx", "name"}
ITEMS = re.compile(
    "(item|product|movie|film|book|song|track|artist|album|game|video|article|tag|sku|asin)(s|id)?"
)
_USERS = re.compile(
    "(user|customer|visitor|viewer|member|buyer|shopper|listener|reader|client|session)(s|id)?"
)
_OTHER_KINDS = {"user", "customer", "person", "author", "gene", "protein", "drug", "disease"}
# These name another of the same kind.
_PEERS = {
    *("friend", "neighbor", "neighbour", "follower", "followed", "followee", "following"),
    *("follows", "knows", "parent", "child", "manager", "boss", "referrer", "winner", "loser"),
    *("home", "away", "other", "related", "similar", "next", "previous"),
}
_ROLES = {*" ".join([*_PAIRS, *_PAIRS.values()]).split()} - {"user", "item", "movie", "product"}
_PROPERTIES = re.compile(
    r"(weight|score|rating|value|count|cost|amount|distance|length|duration|capacity|sign|label|"
    r"type|kind|relation|relationship|rel|r|predicate|interaction|edge|time|timestamp|ts|date|"
    r"datetime|year|month|day|since|lat|lon|lng|latitude|longitude)s?"
)


def words_of(name: str) -> list[str]:
    """Splits `FromNodeId`, `:START_ID` or `user_id:token` into words, without a type."""
    name = re.sub(r"(?<=\w):[\w\[\]]+$", "", name)
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def has_items_first(ends: Sequence[str]) -> bool:
    """Whether two ends' names put the items first, as `item,user` and `venue,user` do."""

    def leaning(name: str) -> int:
        words = words_of(name)
        return -1 if any(map(_USERS.fullmatch, words)) else any(map(ITEMS.fullmatch, words))

    return bool(ends) and leaning(ends[0]) > leaning(ends[1])


def is_property(name: str) -> bool:
    return any(map(_PROPERTIES.fullmatch, words_of(name)))


def telling_pair(names: Sequence[str]) -> list[str] | None:
    """Finds a pair such as `source_id` and `target_id`, whose names differ in a role alone.

    Of several pairs the most telling is taken, unless another is as telling.
    """
    by_words = {tuple(words_of(name.partition("(")[0])): name for name in names}
    pairs = defaultdict[int | None, list[list[str]]](list)
    for words, name in by_words.items():
        for at, role in enumerate(words):
            before, after = words[:at], words[at + 1 :]
            if any((*before, other, *after) in by_words for other in _SIBLINGS.get(role, "")):
                continue
            for other in _PAIRS.get(role, "").split():
                if partner := by_words.get((*before, other, *after)):
                    are_first = {name, partner} == set(names[:2])
                    pair = [*names[:2]] if are_first and role in _UNDIRECTED else [name, partner]
                    pairs[_rank(name, role, {*before, *after}, are_first)].append(pair)
    best = pairs[min((rank for rank in pairs if rank is not None), default=-1)]
    return best[0] if len(best) == 1 else None


def _rank(name: str, role: str, rest: set[str], are_first: bool) -> int | None:
    """Says how telling a pair is, from 0 for the most, by its first name's role and other words."""
    if not rest and role in ("source", "src", "from"):
        return int(role == "from")
    if are_first and role != "user" and not is_property(name):
        return 1
    # Without a word such as `node`, these may be a span of time, or a numbering.
    is_vague = role in ("start", "left", *_SIBLINGS) and not rest and name[0] not in "_:"
    if is_vague or is_property(name) or not (rest <= _ANY_NODE or "id" in rest):
        return None
    return 4 if role == "user" else 2 + bool(rest)


def is_an_id(name: str) -> bool:
    return not _ANY_NODE.isdisjoint(words_of(name))


def is_usual_header(names: Sequence[str]) -> bool:
    """Whether these are the names that people give the two ends of an edge."""
    known = _ANY_NODE | _ROLES | _PEERS | _OTHER_KINDS
    words = [[word for word in words_of(name) if len(word) > 1] for name in names]
    is_known = (word in known or ITEMS.fullmatch(word) for word in itertools.chain(*words))
    return (all(words) and all(is_known)) or list(names) == ["V1", "V2"]  # R's


def are_two_kinds(first: str, second: str) -> bool:
    """Whether two ends' names differ by more than their roles, as `user_id` and `film_id` do."""
    words = [set(words_of(name)) - _ANY_NODE for name in (first, second)]
    kinds = [
        {re.sub("(?<=...)(er|ee|or|ed|ing|s)$", "", word) for word in some - _ROLES - _PEERS}
        for some in (
            {word for word in of_end if word[1:] and not word.isdecimal()} for of_end in words
        )
    ]
    is_a_peer = any(some & _PEERS and not kind for some, kind in zip(words, kinds, strict=True))
    return (kinds[0] != kinds[1] and not is_a_peer) or words == [{"u"}, {"i"}]


def names_in_comment(comment: str, width: int) -> list[str] | None:
    """Returns the columns' names, if the comment just above the edges is their header."""
    text = comment.lstrip("#% ")
    for separator in ("\t", ",", ";", None):
        names = [name.strip() for name in text.split(separator)]
        are_words = all(re.match(r"[^\W\d][^:]*$", name) for name in names)
        if len(names) == width and are_words and (separator == "\t" or is_usual_header(names[:2])):
            return names
    return None


def are_positions(names: Sequence[str]) -> bool:
    """Whether the columns have no names, and go by 1, 2 and so on."""
    return all(name == str(number) for number, name in enumerate(names, 1))
