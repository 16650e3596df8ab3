"""Class and group names, from a table's columns or from directory names."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from sslkit.data.names import normalise_path
from sslkit.errors import InputError, format_suggestion

UNLABELLED = ""
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "cls", "category", "target", "y")
FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE]-\d+)")
LIST = re.compile(r"\[.*\]", re.S)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
BOOLEAN = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
MISSING = frozenset({"NA", "N/A", "n/a", "#N/A", "NaN", "nan"})
MISSING_AMONG_NUMBERS = frozenset({"NULL", "null", "-"})  # among names, these are a genotype and a staining grade
_CENSORED = re.compile(rf"[<>≤≥~]=? ?{NUMBER.pattern}")
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
_MAX_EVIDENT_CLASSES = 20
_MIN_EVIDENT_CLASS_SIZE = 10
_SPLIT_NAMES = frozenset({"train", "training", "test", "testing", "val", "valid", "validation"})


def get_column_key(name: str) -> str:
    """Headers match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", normalise_path(name).strip().casefold())


def find_column(columns: list[str], expected: str, location: str) -> str:
    for name in columns:
        if get_column_key(name) == get_column_key(expected):
            return name
    raise InputError(f"{location} has no column {expected!r}.{format_suggestion(expected, columns)}")


def find_matching_columns(columns: list[str], expected: str, location: str) -> list[str]:
    """Resolve a column name. `NR-*` matches all columns with that prefix, unless one has exactly that name."""
    keys = {name: get_column_key(name) for name in columns}
    key = get_column_key(expected)
    if (
        key.endswith("*")
        and key not in keys.values()
        and (found := [name for name in keys if keys[name].startswith(key[:-1])])
    ):
        return found
    return [find_column(columns, expected, location)]


def find_label_column(columns: list[str]) -> str | None:
    by_key = {get_column_key(name): name for name in columns}
    named = [by_key[key] for key in LABEL_COLUMNS if key in by_key]
    alike = [name for key, name in by_key.items() if "label" in key]
    return named[0] if named else alike[0] if len(alike) == 1 else None


def normalise_name(text: str) -> str:
    """Remove what looks the same in a spreadsheet: kinds of space, invisible characters and composed accents."""
    return " ".join(_INVISIBLE.sub("", normalise_path(text)).split())


def get_column_values(values: list[Any], column: str, location: str) -> list[str]:
    """A column's values as normalised strings, with `UNLABELLED` for missing values."""
    texts = ["" if value is None else str(value) for value in values]
    normalised = {text: re.sub(r"^(-?\d+)\.0+$", r"\1", normalise_name(text)) for text in set(texts)}
    names = set(normalised.values()) - MISSING - {UNLABELLED}
    is_numeric = all(NUMBER.fullmatch(name) or name.lower() in BOOLEAN for name in names - MISSING_AMONG_NUMBERS)
    names -= MISSING_AMONG_NUMBERS if is_numeric else set()
    spellings: dict[str, str] = {}
    for name in sorted(names):
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise InputError(f"The column {column!r} of {location} has both {other!r} and {name!r}. Spell them alike.")
    return [normalised[text] if normalised[text] in names else UNLABELLED for text in texts]


def get_class_names(names: list[str], column: str, location: str) -> list[str]:
    distinct = set(names) - {UNLABELLED}
    outlier = [name for name in distinct if FRACTION.fullmatch(name) or LIST.fullmatch(name)]
    if outlier or may_be_continuous(column, names):
        raise InputError(
            f"The column {column!r} of {location} holds values such as {min(outlier or distinct)}, not one class per "
            f"image. If they are classes, put the word class in the column's name."
        )
    return names


def may_be_continuous(column: str, cells: list[str]) -> bool:
    """Whether a column without fractions could hold ages, counts or censored measurements as well as classes."""
    key = get_column_key(column)
    counts = Counter(cell for cell in cells if cell != UNLABELLED)
    numbers = [cell for cell in counts if NUMBER.fullmatch(cell)]
    if re.search(r"class|^cls$|category|(^|_)id$", key):
        return False
    if len(numbers) > 1 and any(map(_CENSORED.fullmatch, counts)):
        return True
    if len(numbers) <= _MAX_EVIDENT_CLASSES or len(numbers) < 0.8 * len(counts):
        return False
    is_numbered = any(set(counts) == set(map(str, range(start, start + len(counts)))) for start in (0, 1))
    is_named = "label" in key or (key in LABEL_COLUMNS and min(counts.values()) >= _MIN_EVIDENT_CLASS_SIZE)
    return not (is_numbered and is_named)


def merge_groupings(groupings: list[list[str]]) -> list[str]:
    """Join the groups of several columns: samples that share a value in any of them end up in one group."""
    if len(groupings) == 1:
        return groupings[0]
    from scipy.cluster.hierarchy import DisjointSet

    rows = [[(column, name) for column, name in enumerate(row) if name] for row in zip(*groupings, strict=True)]
    sets = DisjointSet(value for row in rows for value in row)
    for row in rows:
        for value in row[1:]:
            sets.merge(row[0], value)
    titles = {}
    for members in sets.subsets():
        column, name = min(members)
        title = f"{name} (column {column + 1})" if column else name
        titles[sets[column, name]] = title
    return [titles[sets[row[0]]] if row else UNLABELLED for row in rows]


def get_parent_directory_names(paths: Iterable[str], location: str) -> list[str]:
    """The first directory of each relative path."""
    labels = []
    for path in paths:
        first, slash, _ = normalise_path(path).partition("/")
        if not slash:
            raise InputError(f"{location}/{first} has no label. Put each image in a directory named after its class.")
        labels.append(normalise_name(first))
    if {name.lower() for name in set(labels)} <= _SPLIT_NAMES:
        splits = ", ".join(sorted(set(labels)))
        raise InputError(f"{location} holds splits ({splits}), not classes. Give one of those directories.")
    return labels
