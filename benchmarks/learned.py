"""Exact search on learned token embeddings, beside ScaNN's approximate one."""

import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
import tensorflow as tf

from benchmarks import harness

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
QUERIES = 1000
LEAVES = (25, 50, 75, 100, 150, 250)


def run(scann_python: Path, directory: Path) -> dict[str, Any]:
    with safetensors.safe_open(
        huggingface_hub.hf_hub_download(MODEL, "model.safetensors"), "np"
    ) as file:
        vectors = np.random.default_rng(0).permutation(
            file.get_tensor("embeddings.word_embeddings.weight")
        )
    queries, rows = vectors[:QUERIES], vectors[QUERIES:]
    exact = tf.math.top_k(tf.matmul(queries, rows, transpose_b=True), 10)
    table = harness.table_of(rows)
    search = harness.on_batches(lambda batch: table.top_k(batch, 10), [[queries]])

    def ours() -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        keys, scores = search(0)
        seconds = time.perf_counter() - start
        np.testing.assert_allclose(scores, exact.values, rtol=1e-4)
        return seconds, harness.ids_of(keys)

    first_search = ours()[0]
    data = directory / "learned.npz"
    np.savez(data, rows=rows, queries=queries)
    command = [scann_python, Path(__file__).with_name("scann_peer.py"), data]
    runs: dict[str, list[Any]] = {}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        build = float(peer.stdout.readline())
        data.unlink()
        for _ in range(5):
            runs.setdefault(harness.OURS, []).append(ours())
            for leaves in LEAVES:
                print(leaves, file=peer.stdin, flush=True)
                runs.setdefault(f"ScaNN, {leaves} leaves", []).append(
                    json.loads(peer.stdout.readline())
                )

    print(
        f"ScaNN's build: {build:.1f} s. "
        f"Our first search, which codes the rows: {first_search:.1f} s."
    )
    results: dict[str, Any] = {"scann_build_seconds": build, "first_search_seconds": first_search}
    for name, own in runs.items():
        speed = QUERIES / statistics.median(seconds for seconds, _ in own)
        recall = float(
            np.mean((np.array(own[0][1])[:, :, None] == exact.indices.numpy()[:, None]).any(1))
        )
        print(f"{name:20}{speed:8.0f} queries/s at recall {recall:.3f}")
        results[name] = {"queries_per_second": speed, "recall": recall}
    return results
