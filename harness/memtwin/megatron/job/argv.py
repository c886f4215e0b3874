"""Flags as people write them, brought to Megatron's spelling."""

import re
from collections.abc import Mapping, Sequence

from memtwin.errors import InputError
from memtwin.inputs.argv import FALSE, TRUE, Written, check_flag_limits, group_flags, respell
from memtwin.megatron.job.flags import Flag, flag_table
from memtwin.megatron.job.refused import REFUSED

Flags = dict[str, tuple[str, ...]]
"""Known flags in Megatron's spelling, each with its values."""

UNSET = ("false", "null", "none", "~")

# Looking for the nearest spelling costs milliseconds a flag.
_MAX_SUGGESTIONS = 20
_OTHER_SYSTEMS = {"--deepspeed": "deepspeed", "--tensor-para-size": "fastertransformer"}
# The tokenizers whose names mean something here.
_TOKENIZERS = ("NullTokenizer", "GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")


def split_argv(argv: Sequence[str]) -> list[Written]:
    """Group a command line into flags and their values."""
    return group_flags(argv, "Give only the flags that follow pretrain_gpt.py.")


def collect(written: Sequence[Written], warnings: list[str], places: Mapping[str, str] = {}) -> Flags:
    """The known flags that are set, in the order of their last mention. A later mention replaces an earlier one."""
    check_flag_limits(written)
    table = flag_table()
    flags: Flags = {}
    has_unknown = False
    for name, words in written:
        flag = table.get(name) or _find(name, warnings)
        if flag is None:
            if respell(name) not in REFUSED:
                has_unknown = True
            elif not is_unset(words):
                raise InputError(f"{name}: {REFUSED[respell(name)]}")
            continue
        flags.pop(flag.name, None)
        values = _values(flag, words) if words else ()
        if values is not None:
            flags[flag.name] = _spell_choices(flag, values) if flag.choices or flag.kind == "any" else values
    for count, name in enumerate(unknown_flags(written) if has_unknown else ()):
        hint = _nearest(name) if count < _MAX_SUGGESTIONS else ""
        place = f"{places[name]}: " if name in places else ""
        warnings.append(f"{place}{name} is not a flag that memtwin knows, so the verdict is unsure.{hint}")
    return flags


def unknown_flags(written: Sequence[Written]) -> list[str]:
    """As they were written. One whose last mention turns it off does not count."""
    table = flag_table()
    last = {respell(name): (name, words) for name, words in written if name not in table and not find_flag(name)}
    return [name for name, words in last.values() if not is_unset(words) or _opposite(name)]


def _opposite(name: str) -> str | None:
    """`--rope-fusion false` does not turn that fusion off: `--no-rope-fusion` does."""
    opposites = (f"--{word}{respell(name)[1:]}" for word in ("no", "disable"))
    return next((opposite for opposite in opposites if opposite in flag_table()), None)


def find_flag(name: str) -> Flag | None:
    return _find(name, [])


def mentioned(written: Sequence[Written]) -> set[str]:
    """The known flags among these, even those that are turned off."""
    return {flag.name for name, _ in written if (flag := find_flag(name))}


def join_argv(flags: Mapping[str, Sequence[str]]) -> list[str]:
    return [word for name, values in flags.items() for word in (name, *values)]


def _spell_choices(flag: Flag, values: tuple[str, ...]) -> tuple[str, ...]:
    choices = _TOKENIZERS if flag.dest == "tokenizer_type" else flag.choices
    if not choices or (len(values) == 1 and values[0] in choices):
        return values
    spellings = {choice.lower(): choice for choice in choices}
    return tuple(spellings.get(value.lower(), value) for value in values)


def _find(name: str, warnings: list[str]) -> Flag | None:
    table = flag_table()
    if flag := table.get(name) or table.get(spelling := respell(name)):
        return flag
    if spelling in REFUSED:
        return None
    completions = {flag for known, flag in table.items() if known.startswith(spelling)}
    if len(completions) != 1:
        return None
    flag = completions.pop()
    warnings.append(f"{name} is read as {flag.name}. Megatron itself needs the full name.")
    return flag


def _nearest(name: str) -> str:
    from difflib import get_close_matches

    if respell(name) in _OTHER_SYSTEMS:
        return f" Did you mean to add `--system {_OTHER_SYSTEMS[respell(name)]}`?"
    nearest = _opposite(name) or "".join(get_close_matches(respell(name), flag_table(), n=1, cutoff=0.85))
    return f" Did you mean {nearest}?" if nearest else ""


def is_unset(words: tuple[str, ...]) -> bool:
    # Lower-case `none` is a value of several flags, such as --position-embedding-type.
    return len(words) == 1 and words[0] != "none" and words[0].lower() in UNSET


def _values(flag: Flag, words: tuple[str, ...]) -> tuple[str, ...] | None:
    """The flag's values as Megatron would be given them, or None if the words turn it off."""
    if words[0].isdecimal() and flag.kind in ("int", "float"):
        return words
    if is_unset(words):
        return None
    if flag.is_switch:
        word = " ".join(words).lower()
        return None if word in FALSE else () if word in TRUE else words
    if flag.kind == "any":
        return () if [word.lower() for word in words] == ["true"] else words
    if flag.is_list:
        return tuple(re.findall(r"""[^\s,\[\]'"]+""", " ".join(words)))
    if flag.kind in ("layout", "expr", "pair"):
        # Backslashes and quotes are there for the shell that Megatron-LM's tests paste these values into.
        text = re.sub(r"""[\\'"]""", "", " ".join(words))
        if flag.kind == "pair":
            text = ",".join(re.findall(r"[^\s,\[\]()]+", text))
        elif flag.kind == "expr" and len(words) > 1 and all(map(str.isdigit, words)):
            text = f"[{','.join(words)}]"
        text = "".join(text.split())
        return (text,) if text else ()
    return words
