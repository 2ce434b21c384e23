"""Rows in RocksDB, as float16 with a row-wise Adagrad accumulator, and steps on them in NumPy."""

from pathlib import Path

import numpy as np
import rocksdict
import scipy.sparse


class Store:
    """It reads past the page cache, as ours does, and its rows start in one sorted level."""

    def __init__(self, directory: Path, rows: int, dim: int, max_memory: int) -> None:
        self._row = np.dtype([("values", np.float16, dim), ("accumulator", np.float32)])
        blocks = rocksdict.BlockBasedOptions()
        # The rest is for two memtables, and for the files' indexes.
        blocks.set_block_cache(rocksdict.Cache(max_memory * 7 // 8))
        blocks.set_bloom_filter(10, False)
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(blocks)
        options.set_write_buffer_size(max_memory // 24)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        options.set_optimize_filters_for_hits(True)
        self._db = rocksdict.Rdict(str(directory / "db"), options)
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True
        reading = rocksdict.ReadOptions()
        reading.set_async_io(True)
        self._db.set_read_options(reading)
        value = np.array((0.01, 0.1), self._row).tobytes()
        for first in range(0, rows, 2_000_000):
            writer = rocksdict.SstFileWriter(options)
            writer.open(str(path := directory / "part.sst"))
            for key in _keys(np.arange(first, min(first + 2_000_000, rows))):
                writer[key] = value
            writer.finish()
            self._db.ingest_external_file([str(path)])
            path.unlink()

    def close(self) -> None:
        self._db.close()

    def _read(self, ids: np.ndarray) -> tuple[list[bytes], np.ndarray, np.ndarray]:
        distinct, places = np.unique(ids, return_inverse=True)
        keys = _keys(distinct)
        return keys, np.frombuffer(bytearray().join(self._db.get(keys)), self._row), places.ravel()

    def _descend(self, keys: list[bytes], rows: np.ndarray, gradient: np.ndarray) -> None:
        rows["accumulator"] += np.einsum("ij,ij->i", gradient, gradient) / gradient.shape[1]
        rows["values"] -= 0.01 * gradient / np.sqrt(rows["accumulator"])[:, None]
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(keys, rows.view(f"V{rows.itemsize}").tolist(), strict=True):
            batch.put(key, value)
        self._db.write(batch, self._unlogged)

    def pooled_step(self, bags: np.ndarray) -> None:
        keys, rows, places = self._read(bags)
        starts = np.arange(0, bags.size + 1, bags.shape[1])
        pooling = scipy.sparse.csr_array((np.ones(bags.size, np.float32), places, starts))
        sums = pooling @ rows["values"].astype(np.float32)
        self._descend(keys, rows, pooling.T @ np.full_like(sums, 1e-3))

    def sampled_step(self, labels: np.ndarray, negatives: np.ndarray, inputs: np.ndarray) -> None:
        keys, rows, places = self._read(np.concatenate([labels, negatives]))
        own, others = np.split(rows["values"].astype(np.float32)[places], [len(labels)])
        positive, negative = np.exp(np.einsum("ij,ij->i", inputs, own)), np.exp(inputs @ others.T)
        total = positive + negative.sum(1)
        terms = [(positive / total - 1)[:, None] * inputs, negative.T @ (inputs / total[:, None])]
        summing = scipy.sparse.csr_array(
            (np.ones(len(places), np.float32), places, np.arange(len(places) + 1))
        )
        self._descend(keys, rows, summing.T @ np.concatenate(terms) / len(labels))


def _keys(ids: np.ndarray) -> list[bytes]:
    return ids.astype(">u8").view("V8").tolist()
