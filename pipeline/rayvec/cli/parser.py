"""The command line's grammar. The options of training come from `rayvec.options`."""

from __future__ import annotations

import argparse
import difflib
import typing
from collections.abc import Iterable
from typing import Any, NoReturn

from rayvec import __version__
from rayvec.options.given import OPTIONS, Given, shipped_configs
from rayvec.options.groups import COMMAND_OPTIONS, NAMING_OPTIONS, SWITCHES
from rayvec.options.keywords import GENSIM
from rayvec.options.sections import SECTIONS, flag, opposite_flag
from rayvec_workers.errors import RayvecError, shown, warn

MODEL_HELP = "a run's folder, or a word2vec, fastText, Parquet or safetensors file"
_NAMING = {"config", *NAMING_OPTIONS} - {"output"}


def _check_once(action: argparse.Action, parsed: argparse.Namespace, value: Any) -> None:
    """Refuses a second column or file to read, as both may be meant. Any other second value
    wins, with a warning."""
    first = vars(parsed).setdefault("first_values", {}).setdefault(action.dest, value)
    if first != value and action.option_strings:
        twice = f"{action.option_strings[0]} is given twice, as {shown(first)} and {shown(value)}"
        if action.dest in _NAMING:
            raise RayvecError(f"{twice}, and takes one value. Give it once.")
        warn(f"{twice}. The last counts.")


class _Store(argparse.Action):
    def __call__(self, _: Any, parsed: Any, value: Any, option_string: Any = None) -> None:
        _check_once(self, parsed, value)
        setattr(parsed, self.dest, value)


class _Switch(argparse.Action):
    """A flag and its opposite."""

    def __call__(self, _: Any, parsed: Any, value: Any, option_string: Any = None) -> None:
        _check_once(self, parsed, is_on := option_string == self.option_strings[0])
        setattr(parsed, self.dest, is_on)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **settings)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        raise RayvecError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _add_options(parser: Any, names: Iterable[str]) -> None:
    """Adds a flag for each option. Values stay text, for `Given` to validate."""
    for name in names:
        field = OPTIONS[name]
        described = (field.description or "").replace("%", "%%")
        if field.default not in (None, (), {}) and name not in SWITCHES:
            described += f" (default: {field.default})"
        settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": described}
        flags = [flag(name)]
        if name in SWITCHES:
            flags.append(opposite_flag(name))
            settings |= {"action": _Switch, "nargs": 0}
        elif field.default == () or name == "group_by":
            settings |= {"action": "append", "metavar": "COLUMN" if name == "group_by" else "PATH"}
        elif len(choices := _choices(field.annotation)) > 1:
            settings["metavar"] = "{" + ",".join(choices) + "}"
        else:
            settings["metavar"] = name.rpartition("_")[2].upper()
        parser.add_argument(*flags, **settings)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def make_parser() -> Parser:
    parser = Parser(prog="rayvec", description="word2vec as a streaming pipeline on Ray.")
    parser.add_argument("--version", action="version", version=f"rayvec {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)

    def verb(name: str, summary: str, model: bool = False, json: bool = True) -> Any:
        command = verbs.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if model:
            command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        if json:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    def with_input(command: Any, is_needed: bool = True) -> Any:
        command.add_argument(
            "input",
            metavar="INPUT",
            nargs="+" if is_needed else "*",
            help="files, folders or globs, a prepared corpus, or - for standard input",
        )
        command.add_argument(
            "--config",
            metavar="FILE",
            help=f"YAML file of options, or one of: {', '.join(shipped_configs())}",
        )
        return command

    demo = verb(
        "demo", "train on the documentation of this Python, and show neighbours", json=False
    )
    demo.add_argument("--output", metavar="RUN", help="keep the run in this folder")
    for name, summary in (
        ("train", "train vectors; the same command again resumes"),
        ("tune", "search for the settings that score best, and keep their run"),
        ("plan", "say what a run would need"),
    ):
        command = with_input(verb(name, summary), is_needed=name != "train")
        for title, section in SECTIONS.items():
            _add_options(
                command.add_argument_group(title),
                filter(COMMAND_OPTIONS[name].__contains__, section.names()),
            )
    prepare = with_input(verb("prepare", "count, find phrases and encode once, for many runs"))
    _add_options(prepare, COMMAND_OPTIONS["prepare"])

    submit = verb("submit", "run a rayvec command as a job on a Ray cluster", json=False)
    submit.add_argument(
        "--address",
        metavar="URL",
        help="the dashboard's URL (default: RAY_API_SERVER_ADDRESS or RAY_ADDRESS)",
    )
    submit.add_argument("--no-wait", action="store_true", help="print the job's id and return")
    submit.add_argument(
        "--env",
        metavar="K=V",
        action="append",
        default=[],
        help="set a variable in the job, for all who see the job to read; repeatable",
    )
    submit.add_argument(
        "arguments",
        metavar="-- ARGS",
        nargs=argparse.REMAINDER,
        help="the command, as in: train corpus --output run",
    )

    neighbors = verb("neighbors", "nearest tokens by cosine", model=True)
    neighbors.add_argument("tokens", metavar="TOKEN", nargs="*")
    neighbors.add_argument(
        "--sum", action="store_true", help="query the sum of the tokens, not each of them"
    )
    recommend = verb("recommend", "what comes next after a history, oldest first", model=True)
    recommend.add_argument("tokens", metavar="TOKEN", nargs="*")
    recommend.add_argument(
        "--histories",
        metavar="INPUT",
        action="append",
        help="write the answers for every session or user of this input to --output; repeatable",
    )
    embed = verb(
        "embed", "write a vector for each row or session of an input", model=True, json=False
    )
    embed.add_argument("files", metavar="INPUT", nargs="+", help="files, folders or globs, or -")
    embed.add_argument("--output", metavar="FILE", required=True, help="a Parquet file")
    embed.add_argument(
        "--weighting",
        choices=["mean", "sif"],
        default="mean",
        help="sif counts frequent tokens less (default: mean)",
    )
    for name, command in (("recommend", recommend), ("embed", embed)):
        command.add_argument(
            "--keep",
            metavar="COLUMN",
            action="append",
            default=[],
            help="a column of the input to carry along, such as an id; repeatable",
        )
        _add_options(command, COMMAND_OPTIONS[name])
    for command in (neighbors, recommend):
        command.add_argument(
            "--all", action="store_true", help="write the answers for every token to --output"
        )
        command.add_argument(
            "--output", metavar="FILE", help="a Parquet file, for a table of answers"
        )
    analogy = verb("analogy", "A is to B as C is to what", model=True)
    for name in "abc":
        analogy.add_argument(name, metavar=name.upper())
    for command in (neighbors, recommend, analogy):
        command.add_argument(
            "--topn", metavar="N", type=_count, default=10, help="how many (default: 10)"
        )

    evaluate = verb(
        "eval", "score analogies, similarities, or held-out sessions or links", model=True
    )
    evaluate.add_argument("files", metavar="FILE", nargs="+")
    evaluate.add_argument(
        "--restrict-vocab",
        metavar="N",
        type=_count,
        help="use only the N most frequent tokens (default: 300000; for sessions, all)",
    )
    evaluate.add_argument(
        "--kind",
        default="auto",
        metavar="{auto,analogy,similarity,sessions,links}",
        help="what the files hold (default: by content)",
    )
    evaluate.add_argument(
        "--topn",
        metavar="K",
        type=_count,
        action="append",
        help="for sessions and links, count the hits at K (default: 10); repeatable",
    )
    evaluate.add_argument(
        "--train",
        metavar="INPUT",
        action="append",
        help="the training input, to score baselines too; repeatable",
    )
    _add_options(evaluate, COMMAND_OPTIONS["eval"])
    for command in (neighbors, recommend, analogy, evaluate):
        for name, how in (("--allow", "only"), ("--deny", "never")):
            command.add_argument(
                name,
                metavar="FILE",
                action="append",
                help=f"answer {how} with the tokens that are listed there; repeatable",
            )

    export = verb("export", "write the vectors in another format", model=True, json=False)
    export.add_argument(
        "file",
        metavar="FILE",
        help=".bin, .txt or .vec (word2vec), .parquet, .safetensors, or a folder",
    )
    export.add_argument(
        "--vectors",
        choices=["input", "output", "mean", "items"],
        default="input",
        help="which table; items is for an index of recommendations (default: input)",
    )
    export.add_argument(
        "--format",
        choices=["auto", "fasttext", "model2vec"],
        default="auto",
        help="fasttext is its own .bin, with the subwords; model2vec is a folder, which "
        "sentence-transformers loads too (default: by the file's name)",
    )
    export.add_argument(
        "--whole", action="store_true", help="one .safetensors file that answers as the run does"
    )
    export.add_argument(
        "--precision",
        choices=["float32", "float16", "int8"],
        default="float32",
        help="smaller rows, where the format can hold them (default: float32)",
    )
    export.add_argument(
        "--escape", action="store_true", help="percent-encode what a word2vec file cannot hold"
    )
    verb("report", "write RUN/report.html, also while it trains", json=False).add_argument(
        "run", metavar="RUN"
    )
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parses a command line, in which inputs and tokens may also stand after the flags."""
    parser = make_parser()
    parsed, rest = parser.parse_known_args(arguments)
    more = next((name for name in ("input", "tokens", "files") if hasattr(parsed, name)), None)
    marker = rest.index("--") if "--" in rest else len(rest)
    flags = [word.partition("=")[0] for word in rest[:marker] if word.startswith("--")]
    if flags or (rest and not more):
        close = difflib.get_close_matches((flags or rest)[0], list(map(flag, OPTIONS)), 1)
        cure = (
            f"Did you mean {close[0]}?"
            if close and more == "input" and close != flags[:1]
            else f"See `rayvec {parsed.verb} --help`."
        )
        if parsed.verb in ("train", "tune", "plan") and flags:
            cure = GENSIM.get(flags[0][2:].replace("-", "_"), cure)
        raise RayvecError(f"`rayvec {parsed.verb}` takes no {shown((flags or rest)[0])}. {cure}")
    if more:
        getattr(parsed, more).extend(rest[:marker] + rest[marker + 1 :])
    return parsed


def given_by(parsed: argparse.Namespace) -> Given:
    flags = {name: value for name, value in vars(parsed).items() if name in OPTIONS}
    if hasattr(parsed, "model"):  # its --output is a file, and no run's folder
        flags.pop("output", None)
    return Given.of(parsed.verb, flags, getattr(parsed, "config", None))
