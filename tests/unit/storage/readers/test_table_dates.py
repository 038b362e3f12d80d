"""Dates as the sample labels of a table."""

import pandas as pd
import pytest

from daskdep_storage.errors import InputError
from daskdep_storage.paths import StoragePath
from daskdep_storage.readers.tables import TableOptions, read_table

DAYS = pd.date_range("2023-12-20", periods=60)
HOURS = pd.date_range("2024-03-11", periods=60, freq="h")
MONTHS = pd.date_range("1965", periods=60, freq="MS")


def read_labels(directory, columns, suffix="csv"):
    table, path = pd.DataFrame(columns), directory / f"table.{suffix}"
    table = table.assign(a=(table.index % 7) / 4, b=(table.index % 5) / 2)
    getattr(table, {"csv": "to_csv", "xlsx": "to_excel"}.get(suffix, "to_parquet"))(
        path, index=False
    )
    table = read_table(StoragePath(str(path)), "", TableOptions())
    assert list(table.columns) == ["a", "b"]
    return table.index


SPELLINGS = [
    *((DAYS, spelling) for spelling in ("%d-%b-%y", "%-m/%-d/%y", "%d.%m.%y", "%Y%m%d", "%d%b%Y")),
    *(
        (DAYS, spelling)
        for spelling in ("%A, %B %-d, %Y", "%Y年%-m月%-d日", "%y-%m-%d", "%Y.%m.%d")
    ),
    *((MONTHS, spelling) for spelling in ("%b-%y", "%Y-%m", "%B %Y", "%YM%m", "%Y%m", "%d/%m/%Y")),
    (MONTHS, "%-m/%-d/%Y"),
    (HOURS, "%m/%d/%y %I:%M:%S %p"),
    (HOURS, "%d.%m.%Y %H:%M:%S,000"),
    (HOURS, "%Y-%m-%dT%H:%M:%SZ"),
    (HOURS, "%Y/%m/%d %-H:%M UTC"),
    (HOURS, "%a %b %d %H:%M:%S %Y"),
    (HOURS, "%Y%m%d%H"),
    (HOURS, "%d/%b/%Y:%H:%M:%S +0000"),
    (HOURS, "%d/%m/%Y %H.%M.%S"),
    (HOURS, "%Y-%m-%d_%H-%M-%S"),
    (HOURS, "%Y%m%d_%H%M%S"),
    (pd.date_range("2023-10-02", periods=60, freq="7D"), "%G-W%V"),
]


@pytest.mark.parametrize(("dates", "spelling"), SPELLINGS, ids=[each for _, each in SPELLINGS])
def test_date_spellings(tmp_path, dates, spelling):
    if dates is HOURS:  # The 13th decides whether the day comes first.
        assert dates[-1].day == 13
    assert list(read_labels(tmp_path, {"when": dates.strftime(spelling)})) == list(dates)


QUARTERS = pd.date_range("1990", periods=60, freq="QS")
GERMAN_MONTHS = "Jan Feb Mär Apr Mai Jun Jul Aug Sep Okt Nov Dez"
FRENCH_MONTHS = "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc."
DATE_COLUMNS = {
    "german": (MONTHS, {"t": [f"{GERMAN_MONTHS.split()[t.month - 1]} {t:%y}" for t in MONTHS]}),
    "french": (MONTHS, {"t": [f"1 {FRENCH_MONTHS.split()[t.month - 1]} {t:%Y}" for t in MONTHS]}),
    "ordinal_dates": (DAYS, {"date": DAYS.strftime("%Y-%j")}),
    "quarter_first": (QUARTERS, {"q": [f"{t.quarter}Q{t.year}" for t in QUARTERS]}),
    "unix_nanoseconds": (HOURS, {"time": HOURS.as_unit("ns").asi8}),
    "quarters": (QUARTERS, {"q": QUARTERS.to_period("Q").astype(str)}),
    "year_and_month": (MONTHS, {"YEAR": MONTHS.year, "MO": MONTHS.month}),
    "month_name_and_year": (MONTHS, {"Month": MONTHS.month_name(), "Year": MONTHS.year}),
    "other_language": (MONTHS, {"Jahr": MONTHS.year, "Monat": MONTHS.month}),
    "decimal_year": (
        MONTHS,
        {
            "year": MONTHS.year,
            "month": MONTHS.month,
            "decimal date": MONTHS.year + MONTHS.month / 12,
        },
    ),
    "buoy": (HOURS, {"#YY": 2024, "MM": 3, "DD": HOURS.day, "hh": HOURS.hour, "mm": 0}),
    "day_of_year": (DAYS, {"year": DAYS.year, "doy": DAYS.day_of_year}),
    "date_and_time": (HOURS, {"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.strftime("%H:%M")}),
    "date_and_hour": (HOURS, {"date": HOURS.strftime("%Y%m%d"), "hour": HOURS.hour}),
    "record_number_first": (HOURS, {"No.": range(1, 61), "Date Time, GMT": HOURS}),
    "record_number_second": (HOURS, {"TIMESTAMP": HOURS, "RECORD": range(500, 560)}),
    "station_first": (DAYS, {"STATION": "USW094728", "NAME": "CENTRAL PARK, NY", "DATE": DAYS}),
    "unix_time": (HOURS, {"timestamp": HOURS.as_unit("s").asi8}),
    "spreadsheet_serial": (DAYS, {"Date": range(45280, 45340)}),
    "end_of_day": (
        HOURS,
        {"t": [f"{t - pd.Timedelta('1h'):%Y-%m-%d} {t.hour or 24}:00" for t in HOURS]},
    ),
    "utc_offsets": (HOURS, {"t": HOURS.tz_localize("UTC").tz_convert("Asia/Tokyo").astype(str)}),
}


@pytest.mark.parametrize(("dates", "columns"), DATE_COLUMNS.values(), ids=DATE_COLUMNS)
def test_date_columns(tmp_path, dates, columns):
    assert list(read_labels(tmp_path, columns)) == list(dates)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
@pytest.mark.parametrize("is_split", [False, True])
def test_typed_date_cells(tmp_path, suffix, is_split):
    columns = {"d": HOURS.date, "t": HOURS.time} if is_split else {"when": HOURS}
    assert list(read_labels(tmp_path, columns, suffix)) == list(HOURS)


def test_day_after_the_head_decides_the_order(tmp_path):
    minutes = pd.date_range("2024-03-12", periods=1500, freq="min")
    assert read_labels(tmp_path, {"t": minutes.strftime("%d/%m/%Y %H:%M")}).equals(minutes)


IDENTIFIERS = {
    "long_digits": [str(10**22 + row**2) for row in range(60)],
    "serial_numbers": [f"2021-{row + 1:03}" for row in range(60)],
    "visits": [f"{2001 + row // 3}-0{1 + row % 3}" for row in range(60)],
    "monthly_visits": [f"{1001 + row // 12}-{1 + row % 12:02}" for row in range(60)],
    "plots": [f"{10 + row // 12}-0{1 + row // 3 % 4}-0{1 + row % 3}" for row in range(60)],
    "sections": [f"{1 + row // 12}.{1 + row // 3 % 4}.{1 + row % 3}" for row in range(60)],
    "genes": [f"{name}{row}" for name in ("SEPT", "MARCH") for row in range(1, 13)],
    "accessions": list(range(20010101, 20010161)),
    "cohorts": [200101 + 100 * (row // 5) + row % 5 for row in range(60)],
}


@pytest.mark.parametrize("labels", IDENTIFIERS.values(), ids=IDENTIFIERS)
def test_identifiers_that_resemble_dates_stay_labels(tmp_path, labels):
    assert list(read_labels(tmp_path, {"code": labels})) == labels


@pytest.mark.parametrize("spelling", ["%Y-%m", "%Y%m"])
def test_regular_months_under_an_id_name_stay_labels(tmp_path, spelling):
    labels = MONTHS.strftime(spelling)
    assert list(read_labels(tmp_path, {"patient_id": labels}).astype(str)) == list(labels)


def test_invalid_date_is_reported(tmp_path):
    with pytest.raises(InputError, match="'2024-02-30' is not a date"):
        read_labels(tmp_path, {"date": [*DAYS.strftime("%Y-%m-%d"), "2024-02-30"]})
