"""Fuzzes `Table.load_word2vec`. Its arguments are those of the drivers, less the task."""

import bz2
import codecs
import collections
import gzip
import io
import lzma
import random
import signal
import struct
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np

import carls_ops as carls

WORDS = [b"the", b"7", b"-1", b"1.5", b"nan", "né".encode(), b"route 66", b"\xff\x00", b"w" * 40]
SPLINTERS = [
    *(b" ", b"\t", b"\n", b"\r", b"\r\n", b"\x00", b"\x0b", b"\x0c", b"\x1c", b"\x85"),
    *(b"\xa0", b"\xff", b"<unk>"),
    *(b"-", b"+", b".", b"e", b"_", b",", b"0", b"9" * 18, b"9" * 19, b"0x1p3", b"1_0", b"1j"),
    *(b"nan", b"nan(1)", b"-inf", b"1e39", b"1e-60", b"1e999", b"16384", b"16385", b"\x1f\x8b"),
    *(codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x00\xd8", "٣".encode()),
    *(struct.pack("<f", value) for value in (np.nan, np.inf, 3e38, 1e-45)),
]
# These files have well under a megabyte, which takes milliseconds to read.
MOST_SECONDS = 5


def valid_file(dice: random.Random, integers: bool) -> bytes:
    dim = dice.choice([1, 2, 3, 20])
    keys = [b"%d" % number for number in range(dice.choice([0, 1, 2, 5, 120]))]
    if not integers:
        keys[:4] = dice.sample(WORDS, len(keys[:4]))
    rows = [(key, [dice.uniform(-2, 2) for _ in range(dim)]) for key in keys]
    header = b"%d %d\n" % (len(keys), dim)
    if dice.random() < 0.3:
        end = dice.choice([b"", b"\n"])
        return header + b"".join(
            key.replace(b" ", b"_") + struct.pack(f"<c{dim}f", b" ", *row) + end
            for key, row in rows
        )
    layout = dice.choice([b" %g", b" %.2e", b" %d", b"\t%f"]) * dim
    text = dice.choice([b"", header]) + b"".join(
        key + layout % (*row,) + b"\n" for key, row in rows
    )
    text = text.replace(b"\n", dice.choice([b"\n", b"\n", b"\r\n", b"\r", b" \n\n"]))
    encoding = dice.choice([None, None, None, None, "utf-8-sig", "utf-16"])
    return text.decode(errors="replace").encode(encoding) if encoding else text


def mutate(data: bytes, dice: random.Random) -> bytes:
    # The first line decides how the rest is read.
    at = dice.randint(0, min(len(data), dice.choice([12, len(data), len(data)])))
    source = dice.randint(0, len(data))
    new = dice.choice(
        [
            b"",
            dice.randbytes(dice.randint(1, 4)),
            data[source : source + dice.randint(1, 60)],
            *dice.choices(SPLINTERS, k=3),
        ]
    )
    if dice.random() < 0.03:
        new = new[:4] * dice.choice([5000, 70_000])
    return data[:at] + new + data[at + dice.choice([0, 0, 0, 1, 1, 1, 4, 20, len(data)]) :]


def zipped(data: bytes) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("vectors"), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


COMPRESSORS = [
    lambda data: gzip.compress(data, mtime=0),
    lambda data: bz2.compress(data, 1),
    lambda data: lzma.compress(data, preset=0),
    zipped,
]


def mutated_file(dice: random.Random, integers: bool) -> bytes:
    data = valid_file(dice, integers)
    for _ in range(dice.choice([1, 1, 2, 4])):
        data = mutate(data, dice)
    if dice.random() < 0.2:
        data = dice.choice(COMPRESSORS)(data)
        if dice.random() < 0.6:
            data = mutate(data, dice)
    return data


def loads(path: Path, integers: bool) -> bool:
    """A file gives finite rows, or a plain ValueError that names it."""
    try:
        table = carls.Table.load_word2vec(path, key_dtype="int64" if integers else "string")
    except ValueError as error:
        if type(error) is not ValueError or not str(error).startswith(str(path)):
            raise
        return False
    if not np.isfinite(table.to_tensors()[1]).all():
        raise AssertionError("The table has a value that is not finite.")
    return True


def give_up(*_: object) -> None:
    raise AssertionError(f"One file took {MOST_SECONDS} s of CPU time.")


def main(seed: str, first: str, rounds: str, scratch: str) -> None:
    signal.signal(signal.SIGPROF, give_up)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*repeated keys")
    path = Path(scratch, "vectors.zip")  # Only a zip needs its suffix.
    outcomes: collections.Counter[bool] = collections.Counter()
    for number in range(int(first), int(first) + int(rounds)):
        print(number, flush=True)
        dice = random.Random(f"{seed} {number}")
        for _ in range(200):
            integers = dice.random() < 0.25
            data = mutated_file(dice, integers)
            path.write_bytes(data)
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                outcomes[loads(path, integers)] += 1
            except BaseException:
                print(f"The file has {len(data)} bytes: {data[:400]!r}", file=sys.stderr)
                raise
    signal.setitimer(signal.ITIMER_PROF, 0)
    if len(outcomes) < 2:
        raise AssertionError("The files should neither all load nor all be refused.")
    print(f"{rounds} rounds, {outcomes.total()} files, {outcomes[True]} files loaded")


if __name__ == "__main__":
    main(*sys.argv[1:])
