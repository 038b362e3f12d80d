"""The names of months and seasons, as spreadsheets write them in western European locales."""

import unicodedata

_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar marz april mai juni juli august september oktober november dezember",
    "janvier fevrier mars avril mai juin juillet aout septembre octobre novembre decembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro marco abril maio junho julho agosto setembro outubro novembro dezembro",
    "januari februari maart april mei juni juli augustus september oktober november december",
    "januari februari mars april maj juni juli augusti september oktober november december",
)
ENGLISH_MONTHS = _MONTH_NAMES[0].split()
MONTH_NUMBERS = {
    name[:length]: number
    for names in map(str.split, _MONTH_NAMES)
    for number, name in enumerate(names, 1)
    for length in (3, 4, 5, None)
    if name[:length] != "jui"  # French juin or juillet.
} | {"mrz": 3, "mrt": 3}
"""By name or abbreviation, after `fold_text`."""
SEASON_MONTHS = {"djfmamjjasondj"[month - 1 : month + 2]: month for month in range(1, 13)}
"""The middle month of a season such as DJF."""


def fold_text(text: str) -> str:
    """Return `text` in lowercase and without accents."""
    decomposed = unicodedata.normalize("NFKD", text.lower())
    return "".join(character for character in decomposed if not unicodedata.combining(character))
