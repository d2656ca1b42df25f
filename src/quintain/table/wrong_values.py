"""Finds the wrong values that earlier releases stored, so that they count as stale although their inputs are unchanged.

They are tokens of misread conversations or of misplaced images, duplicates that were flagged wrongly, cleaned text with
CRLF left in, and text that was extracted under a wrong HTTP charset. A column's provenance shows whether it may hold
any. Only then are its rows read, and only once: the verdicts are kept beside the table.
"""

import contextlib
import importlib.util
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import FragmentMetadata

from quintain.errors import QuintainError, require_format
from quintain.table import filters
from quintain.table.provenance import Provenance, digest
from quintain.table.snapshot import Snapshot, deletions

FORMAT = 1
VERDICTS = "_quintain/checked_values.json"

# Returns True if these fragments hold a wrong value, given the table and the columns to read.
Check = Callable[[Snapshot, list[str], list[int]], bool]

_ROLES = ("user", "assistant", "tool", "system")
_ROLE_ALIASES = (
    *("human", "prompter", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
    *("function_call", "observation", "function_response"),
)
_QUALITY_VERDICTS = ("gopher_quality", "gopher_repetition", "fineweb", "c4")
_SHINGLE_WORDS = 5
# Longer texts have too many shingles to match by chance.
_SHORT_TEXT_WORDS, _SHORT_TEXT_CHARS = 20, 1000
# In a script without spaces, each character is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u312f\u31f0-\ua4cf"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[^\W_]")


def wrong_fragments(table: Snapshot, column: str) -> set[int]:
    """Returns the ids of the fragments in which the column holds wrong values. A pinned version is read as it was."""
    provenance = table.provenance.get(column)
    if table.is_pinned or provenance is None or not provenance.built_in:
        return set()
    check: Check
    if is_chat_of_earlier_release(provenance):
        return _wrong_conversations(table, column, provenance)
    if may_have_crlf(provenance):
        check, columns = _has_crlf, provenance.outputs[:1]
    elif may_have_wrong_charsets(provenance) and all(map(importlib.util.find_spec, ["resiliparse", "webencodings"])):
        check, columns = _has_wrong_charset, [provenance.outputs[0], "html", "charset"]
    elif may_have_wrong_duplicates(provenance) and (hashes := table.provenance.get(provenance.reads[0])):
        columns = [*provenance.outputs, "id", hashes.reads[0], *_verdicts_of_prepare(table, provenance)]
        check = _has_wrong_duplicate
    else:
        return set()
    if not set(columns) <= set(table.schema.names):
        return set()
    fragments = [fragment for fragment in table.fragments if table.identity(fragment, column)]
    # A duplicate and its survivor may lie in any two fragments.
    groups = [fragments] if check is _has_wrong_duplicate else [[fragment] for fragment in fragments]
    return {fragment.id for group in failing_groups(table, check, columns, groups) for fragment in group}


def is_chat_of_earlier_release(provenance: Provenance) -> bool:
    """Whether 0.1 or 0.2 last wrote these conversation tokens. Later runs check them before they add to them."""
    return provenance.udf == "tokenize_chat" and provenance.built_in and "ends_open" not in provenance.details


def _wrong_conversations(table: Snapshot, column: str, provenance: Provenance) -> set[int]:
    """Finds the faults that show without the template. `columns/chat/earlier_releases.py` finds the others."""
    _, n_tokens, _, n_images = provenance.outputs
    checks: list[tuple[Check, list[str]]] = []
    if provenance.ingredients.get("version") == digest("1"):
        checks.append((_has_misread_conversation, [provenance.reads[0], n_tokens]))
    if (images := provenance.details.get("images")) in provenance.reads:
        checks.append((_has_image_markers, [*provenance.reads[: provenance.reads.index(images)], n_images]))
    groups = [[fragment] for fragment in table.fragments if table.identity(fragment, column)]
    return {
        fragment.id
        for check, columns in checks
        if set(columns) <= set(table.schema.names)
        for (fragment,) in failing_groups(table, check, columns, groups)
    }


def may_have_crlf(provenance: Provenance) -> bool:
    """Whether `clean` made the column before it knew of CRLF. `--no-crlf` gives the same values, but by choice."""
    knew_of_crlf = "parameter crlf" in provenance.ingredients or "--no-crlf" in provenance.command
    return provenance.udf == "clean" and not knew_of_crlf


def may_have_wrong_charsets(provenance: Provenance) -> bool:
    return provenance.udf == "extract" and "charset" in provenance.reads and "checks_charset" not in provenance.details


def may_have_wrong_duplicates(provenance: Provenance) -> bool:
    return provenance.udf == "dedup" and "--near" in provenance.command and "short_texts" not in provenance.details


def failing_groups(
    table: Snapshot, check: Check, columns: list[str], groups: list[list[FragmentMetadata]]
) -> list[list[FragmentMetadata]]:
    """Returns the groups of fragments that fail the check. A verdict is filed under the files that it is about."""
    record = table.store.read_json(VERDICTS) or {"format": FORMAT, "wrong": {}}
    require_format(record, FORMAT, VERDICTS)
    verdicts: dict[str, bool] = record["wrong"]
    known, failing = len(verdicts), []
    for group in groups:
        files = [([table.identity(fragment, name) for name in columns], deletions(fragment)) for fragment in group]
        key = digest(columns, files)
        if key not in verdicts:
            verdicts[key] = check(table, columns, [fragment.id for fragment in group])
        if verdicts[key]:
            failing.append(group)
    if len(verdicts) > known:
        with contextlib.suppress(OSError, QuintainError):  # a table that cannot be written to is checked each time
            table.store.write_json(VERDICTS, record)
    return failing


def _has_crlf(table: Snapshot, columns: list[str], fragments: list[int]) -> bool:
    # If the line after it was removed, half a CRLF ends the text.
    found = (pc.match_substring_regex(batch[0], r"\r(\n|$)") for batch in table.scan(columns, None, fragments))
    return any(matches.true_count for matches in found)


def _has_wrong_charset(table: Snapshot, columns: list[str], fragments: list[int]) -> bool:
    """Reads only the pages whose text shows a sign: what UTF-8 could not decode, or more than ASCII from another."""
    from quintain.table import charsets

    text = filters.quote(columns[0])
    has_sign = f"{text} LIKE '%\ufffd%' OR (charset <> 'utf-8' AND regexp_match({text}, '[^[:ascii:]]'))"
    for batch in table.scan(["html", "charset"], f"charset IS NOT NULL AND ({has_sign})", fragments, batch_size=64):
        for page, charset in zip(batch["html"].to_pylist(), batch["charset"].to_pylist(), strict=True):
            if isinstance(page, bytes) and charsets.is_wrong(page, charset):
                return True
    return False


def _has_misread_conversation(table: Snapshot, columns: list[str], fragments: list[int]) -> bool:
    conversations, token_counts = columns
    batches = table.scan([conversations], f"{filters.quote(token_counts)} IS NOT NULL", fragments)
    return any(misread_by_first_release(stored) for batch in batches for stored in batch[0].to_pylist())


def _has_image_markers(table: Snapshot, columns: list[str], fragments: list[int]) -> bool:
    """Whether a conversation has LLaVA's marker for each of its images. The markers were taken for ordinary text."""
    *conversations, n_images = columns
    for batch in table.scan(columns, f"{filters.quote(n_images)} > 0", fragments):
        rows = zip(batch.select(conversations).to_pylist(), batch[n_images].to_pylist(), strict=True)
        if any(repr(row).count("<image>") == count for row, count in rows):
            return True
    return False


def misread_by_first_release(stored: Any) -> bool:
    """Whether Quintain 0.1 misread this conversation: it took roles literally, and ignored weights and aliases."""
    try:
        turns = json.loads(stored) if isinstance(stored, str) else stored
    except ValueError:
        return False
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return False
    return any(_was_misread({key: value for key, value in turn.items() if value is not None}) for turn in turns)


def _was_misread(turn: dict[str, Any]) -> bool:
    role = turn.get("role")
    if not isinstance(role, str):
        return "human" in turn
    if "content" not in turn and turn.keys() & {"value", "text"}:
        return True
    is_alias = role not in _ROLES and role.strip().lower() in (*_ROLES, *_ROLE_ALIASES)
    return is_alias or str(turn.get("weight")).lower() in ("0", "0.0", "false") or "function_call" in turn


def _verdicts_of_prepare(table: Snapshot, flags: Provenance) -> list[str]:
    """Returns the quality verdicts if `prepare` made the flags. Only it adds them between the hashes and the flags."""
    names = table.schema.names
    if not {flags.reads[0], flags.outputs[0]} <= set(names):
        return []
    between = names[names.index(flags.reads[0]) : names.index(flags.outputs[0])]
    return list(_QUALITY_VERDICTS) if set(_QUALITY_VERDICTS) <= set(between) else []


def _has_wrong_duplicate(table: Snapshot, columns: list[str], fragments: list[int]) -> bool:
    flag, survivor, _, text, *verdicts = columns
    is_copy = filters.quote(flag)
    if verdicts and _has_failing_survivor(table, is_copy, survivor, verdicts):
        return True
    return _has_chance_duplicate(table, is_copy, survivor, text)


def _has_failing_survivor(table: Snapshot, is_copy: str, survivor: str, verdicts: list[str]) -> bool:
    """Whether a copy passes the quality rules and its survivor does not, so that a filter by both loses the text."""
    passes = " AND ".join(f"{filters.quote(verdict)} = 'ok'" for verdict in verdicts)
    survivors = table.dataset.to_table([survivor], f"{is_copy} AND {passes}")[0]
    failing = table.dataset.to_table(["id"], f"NOT {is_copy} AND NOT ({passes})")[0]
    return bool(pc.any(pc.is_in(failing, survivors)).as_py())


def _has_chance_duplicate(table: Snapshot, is_copy: str, survivor: str, text: str) -> bool:
    """Whether a very short text is flagged only because its 32-bit hashes equal those of its survivor."""
    short_copies: dict[Any, set[str]] = {}
    for batch in table.scan([survivor, text], is_copy):
        short = batch.filter(pc.less_equal(pc.utf8_length(batch[text]), _SHORT_TEXT_CHARS))
        for survivor_id, copy in zip(short[survivor].to_pylist(), short[text].to_pylist(), strict=True):
            if len(_words(copy)) <= _SHORT_TEXT_WORDS:
                short_copies.setdefault(survivor_id, set()).add(copy)
    if not short_copies:
        return False
    survivors = pa.array(list(short_copies), table.field("id").type)
    for batch in table.scan(["id", text], f"NOT {is_copy}"):
        found = batch.filter(pc.is_in(batch["id"], survivors))
        for survivor_id, original in zip(found["id"].to_pylist(), found[text].to_pylist(), strict=True):
            if not all(_have_words_in_common(copy, original or "") for copy in short_copies[survivor_id]):
                return True
    return False


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKD", text).casefold()
    return _WORD.findall("".join(character for character in folded if not unicodedata.combining(character)))


def _have_words_in_common(first: str, second: str) -> bool:
    """Whether two texts have the same words, or share a shingle. Texts that matched by chance do neither."""
    first_words, second_words = _words(first), _words(second)
    if not first_words or not second_words:
        return first == second
    if "".join(first_words) == "".join(second_words):
        return True
    return not _shingles(first_words).isdisjoint(_shingles(second_words))


def _shingles(words: list[str]) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + _SHINGLE_WORDS]) for start in range(len(words) - _SHINGLE_WORDS + 1)}
