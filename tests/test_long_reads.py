"""A long read sees one instant, and holds no writer up."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from servers import PlainClient
from support import gaussian, rows_of, table_of

import carls_ops as carls
from carls_ops import service_pb2

pytestmark = pytest.mark.one_store

ROWS, DIM, K = 20_000, 16, 8
BASE, QUERIES = gaussian(ROWS, DIM), gaussian(200, DIM, seed=1)
KEYS = np.arange(ROWS)


def states():
    """Returns what the writer's table may be, as its sign, its keys and its tagged keys."""
    for sign in (1, -1):
        own = KEYS[(sign > 0) == KEYS % 2]
        tagged = own[own % 3 == 0]
        yield from [(sign, KEYS, KEYS[:0]), (sign, own, KEYS[:0]), (sign, own, tagged)]


def write_until(stop, table):
    """Every row changes, half of them move, and a tag's number lapses and is used again."""
    for sign, keys, tagged in itertools.cycle(states()):
        if stop.is_set():
            return
        if len(tagged):
            table.tag(tagged, "tag")
            table.untag(tagged)
            table.tag(keys[:1], "another")
            table.untag(keys[:1])
        elif len(keys) == ROWS:
            table.assign(KEYS, sign * BASE)
        else:
            table.remove(np.setdiff1d(KEYS, keys))


def best(sign, keys):
    order = np.argsort(-sign * QUERIES @ BASE[keys].T, 1)[:, :K]
    return keys[order] if len(keys) else np.full((len(QUERIES), K), -1)


def as_pairs(keys, values):
    order = np.argsort(keys)
    return np.c_[keys.numpy()[order], values.numpy()[order, 0]].ravel()


def restored(table):
    copy = carls.Table(DIM, key_dtype="int64")
    copy.restore(table.snapshot())
    keys, values = copy.to_tensors()
    return np.r_[as_pairs(keys, values), np.sum(copy.tags(keys).flat_values == b"tag")]


def pairs_of(sign, keys):
    return np.c_[keys, sign * BASE[keys, 0]].ravel()


# What to ask, and the answer of each state.
READS = {
    "top_k": (lambda t: t.top_k(QUERIES, K).keys, lambda sign, keys, _: best(sign, keys)),
    "tags": (
        lambda t: t.top_k(QUERIES, K, with_tags="tag").keys,
        lambda sign, _, tagged: best(sign, tagged),
    ),
    "without tags": (
        lambda t: t.top_k(QUERIES, K, without_tags="tag", deny=KEYS[:5000]).keys,
        lambda sign, keys, tagged: best(sign, np.setdiff1d(keys[keys >= 5000], tagged)),
    ),
    "among": (
        lambda t: t.top_k(QUERIES, K, among=np.tile(KEYS[:900], (200, 1))).keys,
        lambda sign, keys, _: best(sign, keys[keys < 900]),
    ),
    "softmax_loss": (
        lambda t: t.softmax_loss(np.full(200, ROWS), QUERIES, reduction="none"),
        lambda sign, keys, _: np.logaddexp(
            0, tf.reduce_logsumexp(sign * QUERIES @ BASE[keys].T, 1)
        ),
    ),
    "to_tensors": (lambda t: as_pairs(*t.to_tensors()), lambda sign, keys, _: pairs_of(sign, keys)),
    "snapshot": (restored, lambda sign, keys, tagged: np.r_[pairs_of(sign, keys), len(tagged)]),
}


@pytest.mark.parametrize(("read", "answer"), READS.values(), ids=READS)
def test_a_read_beside_a_writer_sees_one_instant(read, answer):
    table, stop = table_of(BASE, KEYS, key_dtype="int64"), threading.Event()
    answers = [answer(*state) for state in states()]

    def state_seen(_):
        found = np.asarray(read(table))
        close = (found.shape == own.shape and np.allclose(found, own, 1e-5) for own in answers)
        return list(close).index(True)

    with ThreadPoolExecutor(3) as pool:
        writer, seen = pool.submit(write_until, stop, table), []
        try:
            while len(set(seen)) < 2 or len(seen) < 24:
                seen += pool.map(state_seen, range(4))
        finally:
            stop.set()
        writer.result()


def test_writers_go_on_while_a_client_does_not_read_its_save():
    with carls.Server() as server:
        keys = np.arange(300_000)
        place = {"key_dtype": "int64", "name": "t", "service_address": server.address}
        table = table_of(gaussian(len(keys), 64), keys, **place)
        before = table.to_tensors()
        stream = PlainClient(server.address).channel.unary_stream("/carls.service.Tables/Save")(
            service_pb2.SaveRequest(header={"table": "t"}).SerializeToString()
        )
        pieces = [next(stream)]
        table.assign(keys[::3], tf.zeros([100_000, 64]))
        table.remove(keys[1::3])
        table.scale_counts(2)
        table.restore(table_of(gaussian(1, 64), [7], key_dtype="int64").snapshot())
        assert list(rows_of(table)) == [7]
        parts = [service_pb2.Piece.FromString(piece).data for piece in [*pieces, *stream]]
    copy = carls.Table(64, key_dtype="int64")
    copy.restore(carls.Snapshot(tf.constant(parts)))
    for found, expected in zip(copy.to_tensors(), before, strict=True):
        np.testing.assert_array_equal(found, expected)
