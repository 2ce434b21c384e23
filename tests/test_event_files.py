"""Events read alike, however they were saved."""

import datetime
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from carls_lite._history import fingerprint
from carls_ops._recommending.columns import Columns
from carls_ops._recommending.log import Log

pytestmark = pytest.mark.one_store
CLEAN = (
    "user,item,time\n17850,007,2024-02-01 08:30\n,café,2024-02-13 09:00\n12,7,2024-03-01 00:00\n"
)
OWNERS = [fingerprint(b"17850"), 0, fingerprint(b"12")]
DATES = pd.to_datetime(["2024-02-01 08:30", "2024-02-13 09:00", "2024-03-01 00:00"], utc=True)
TIMES = [date.timestamp() for date in DATES]


def read(tmp_path, data, columns=None, name="events.csv"):
    (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    columns = columns or Columns("user", "item", "time")
    return columns.read(columns.read_file(str(path), False), False)


def dated(form):
    lines = zip(["17850,007", ",café", "12,7"], DATES, strict=True)
    return "user,item,time\n" + "".join(f'{ids},"{date:{form}}"\n' for ids, date in lines)


SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").replace("17850", "17850,0"),
    "floats": CLEAN.replace("17850", "17850.0").replace("12,", "12.0,"),
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.replace("user,item", "USER,Item") + "  \n",
    "a title": "Sales, by item\n\n" + CLEAN,
    "NULL": CLEAN.replace("\n,", "\nNULL,"),
    "empty rows": CLEAN + "\n,,\n5,,2024-01-01\n",
    "joined": CLEAN.replace("12,", "user,item,time\n12,"),
    "American": dated("%m/%d/%Y %H:%M"),
    "German": dated("%d.%m.%Y %H:%M"),
    "words": dated("%b %d, %Y %I:%M %p"),
    "Excel": dated("%-m/%-d/%y %-H:%M"),
    "short years": dated("%d.%m.%y %H:%M"),
    "Oracle": dated("%d-%b-%y %H:%M"),
    "twelve hours": dated("%m/%d/%Y %I:%M:%S %p"),
    "BigQuery": dated("%Y-%m-%d %H:%M:%S UTC").replace("09:00:00", "09:00:00.000"),
    "a blank": CLEAN.replace("\n,", "\n ,"),
    "zones": CLEAN.replace(" 08:30", "T09:30+01:00")
    .replace(" 09:00", "T09:00Z")
    .replace("00:00", "00:00Z"),
    "Unix": "user,item,time\n17850,007,{}\n,café,{}\n12,7,{}\n".format(*TIMES),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_reads_like_a_clean_one(tmp_path, data):
    events = read(tmp_path, data)
    assert events.items.to_pylist() == ["007", "café", "7"]
    assert events.owners.tolist() == OWNERS
    assert events.times.tolist() == TIMES


def test_a_file_may_be_compressed(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), name="a.csv.gz").times.tolist() == TIMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "must have one column 'user'"),
        (CLEAN.replace("time", "when"), r"one column 'time', but has \['user', 'item', 'when'\]"),
        (CLEAN.replace("2024-03-01 00:00", "soon"), "has 'soon', which is no date"),
        (dated("%d/%m/%Y").replace("13/", "12/"), "'01/02/2024', and its dates do not show"),
        (dated("%d/%m/%Y").replace("01/03", "03/14"), "its dates do not show"),
        (CLEAN.replace("café", '"café'), "line 3 has a stray quote"),
        (CLEAN.replace("007", '"007').replace(",7", ',"7'), "line 2 has a stray quote"),
        (CLEAN + "1,2,3,4\n", "Expected 3 columns, got 4: 1,2,3,4"),
        (CLEAN.encode("latin-1"), "events.csv.*UTF-?8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)


def test_earlier_dates_settle_which_number_is_the_day(tmp_path):
    read(tmp_path, dated("%d/%m/%Y"), columns := Columns("user", "item", "time"))
    assert read(tmp_path, "user,item,time\n1,2,01/03/2024\n", columns).times.tolist() == TIMES[2:]


FRAME = pd.DataFrame({"user": [17850, np.nan, 12], "item": ["007", "café", "7"], "time": DATES})
FRAMES = {
    "pandas": FRAME,
    "categories": FRAME.astype({"item": "category", "user": "Int32"}).set_axis([5, 5, 1]),
    "mixed": FRAME.assign(item=["007", "café", 7], user=["17850", None, 12]),
    "text": FRAME.assign(user=["17850.0", None, "12"]),
    "Polars": pl.from_pandas(FRAME).with_columns(pl.col("item").cast(pl.Categorical)),
    "Arrow": pa.concat_tables([pa.table(FRAME[:1]), pa.table(FRAME[1:])]),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_frames_read_alike(frame):
    events = Columns("user", "item", "time").read(frame, False)
    assert events.items.to_pylist() == ["007", "café", "7"]
    assert (events.owners.tolist(), events.times.tolist()) == (OWNERS, TIMES)


def test_an_event_without_a_time_is_the_oldest():
    days = [datetime.date(1970, 1, 3), None, datetime.date(1970, 1, 2)]
    events = Columns("user", "item", "time").read(FRAME.assign(time=days), False)
    log = Log.of(events._replace(owners=np.array([1, 2, 3])), True)
    assert log.times.tolist() == [172800, 86400, 86400]
    undated = events._replace(owners=np.array([4, 5, 6]), times=np.full(3, np.nan))
    assert log.extended(undated, True)[0].times[3:].tolist() == [172800] * 3


def test_sessions_without_a_time_go_in_the_order_of_their_first_lines():
    def events(sessions):
        frame = pd.DataFrame({"user": 1, "item": sessions, "session": sessions})
        return Columns(session="session").read(
            frame.assign(item=frame.item * 10 + frame.index), False
        )

    log = Log.of(events([3, 1, 3, 2]), True).extended(events([9, 7, 8]), True)[0]
    assert log.keys.take(log.items).to_pylist() == [30, 32, 11, 23, 90, 71, 82]


def test_numbers_are_refused_where_they_may_have_lost_zeros():
    log = Log.of(Columns().read(FRAME, False), False)
    with pytest.raises(ValueError, match="are numbers, but the model has '007'"):
        log.extended(Columns().read(FRAME.assign(item=7), False), False)


@pytest.mark.parametrize("user", [1.5, 2.0**63])
def test_an_id_that_is_no_whole_number_is_refused(user):
    with pytest.raises(ValueError, match="'user' must hold text or whole numbers"):
        Columns("user", "item").read(FRAME.assign(user=user), False)
