"""Looks up columns by name, and recognizes the names that hint at the role of a column.

A hint settles only what the values leave open, such as whether 1, 5, 9 are IDs or counts.
"""

import re
from collections.abc import Hashable, Mapping

from daskdep_storage.errors import InputError
from daskdep_storage.readers.tables.cells import normalize_cell

MAX_LISTED_COLUMNS = 20

_ID_NAME = re.compile(
    r"(sample|subject|patient|participant|row)s?([ _.-]?(id|name|no|number))?|_*id|index|"
    r".*[ _.-]id|(?-i:.*[a-z]I[dD])",
    re.IGNORECASE,
)
_TIME_NAME = re.compile(
    r"(.*[ _.-])?(date|datum|fecha|time|zeit|datetime|timestamp|epoch|"
    r"period|year|quarter|month|week|day)"
    r"([ _.(\[/-].*)?|yy.*|yr",
    re.IGNORECASE,
)
_ID_SUFFIX = re.compile(r".*ID|(?!.*(ac|lip|hum|sol|flu|liqu|[^e]o|gr|val|pa|br|rap|ov)id$).*id")
"""Such as eid or FID, but not a word such as acid."""
_QUANTITY_NAME = re.compile(
    r"[a-cx-z]|(.*[ _.-])?(age|dose|count|size|weight|height|income|price|score|temperature|value)"
    r"s?([ _.(\[/-].*)?"
)
_GENERIC_ID_NAMES = ("index", "sample", "row")
"""Libraries give these names to any sample axis, also to one of dates."""
_ANNOTATION_NAME = re.compile(
    r"(gene.?)?(length|start|end|stop|pos|position|chr|chrom|chromosome)|gc(.?content)?|"
    r"(row.)?(m.?z|rt|retention.?time)|mass|mw|(adj.)?[pq].?val(ue)?|p.?adj|fdr|"
    r"log2?.?(fc|fold.?change)|(base)?mean|average|median|sum|total"
)
"""Genomic coordinates, properties of spectral peaks, and statistics of a row."""
_PLACEHOLDER_NAME = re.compile(r"unnamed: \d+|__index_level_\d+__|__null_dask_index__|\.\.\.\d+")
"""What pandas, Arrow, Dask and readr call a column that has no name."""


def normalize_name(name: Hashable) -> str:
    """Return the form in which names are compared: lowercase, without a comment mark."""
    text = normalize_cell(name).lstrip("# ").lower()
    return "" if _PLACEHOLDER_NAME.fullmatch(text) else text


def is_id_name(name: Hashable) -> bool:
    return bool(_ID_NAME.fullmatch(str(name).lstrip("# ")))


def has_id_suffix(name: Hashable) -> bool:
    """Return whether a name ends in ID without a separator, which is weaker than `is_id_name`."""
    text = str(name)
    return bool(_ID_SUFFIX.fullmatch(text if text.endswith("ID") else text.lower()))


def is_specific_id_name(name: Hashable) -> bool:
    return is_id_name(name) and normalize_name(name) not in _GENERIC_ID_NAMES


def is_quantity_name(name: Hashable) -> bool:
    """R names a column of row names X when it reads one."""
    return name != "X" and bool(_QUANTITY_NAME.fullmatch(normalize_name(name)))


def is_annotation_name(name: Hashable) -> bool:
    """Return whether a column of a features-by-samples table is named like no sample."""
    return is_id_name(name) or bool(_ANNOTATION_NAME.fullmatch(normalize_name(name)))


def is_time_name(name: Hashable) -> bool:
    return bool(_TIME_NAME.fullmatch(normalize_name(name)))


def find_columns(names: Mapping[int, Hashable], requested: str, separator: str) -> list[int]:
    """Return the column named `requested`, or else the columns that it lists."""
    if not requested:
        return []
    is_one_name = separator not in requested or requested in names.values()
    parts = [requested] if is_one_name else requested.split(separator)
    return [_find_column(names, part) for part in parts]


def _find_column(names: Mapping[int, Hashable], requested: str) -> int:
    """Return the only exact match, or else the only match of the normalized names."""
    requested, normalized = normalize_cell(requested), normalize_name(requested)
    matches = [column for column, name in names.items() if name == requested] or [
        column for column, name in names.items() if normalize_name(name) == normalized
    ]
    if len(matches) != 1:
        problem = "several columns named" if matches else "no column"
        listed = ", ".join(map(str, list(names.values())[:MAX_LISTED_COLUMNS]))
        raise InputError(f"it has {problem} {requested!r}. Its columns include: {listed}.")
    return matches[0]
