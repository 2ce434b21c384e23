"""Serves timings of ScaNN to approximate.py. It runs in an environment without TensorFlow."""

import json
import os
import sys
import time

import numpy as np
import scann


def main() -> None:
    data = np.load(sys.argv[1])
    rows, queries, k = data["rows"], data["queries"], int(data["k"])
    start = time.perf_counter()
    builder = scann.scann_ops_pybind.builder(rows, k, "dot_product")
    builder.set_n_training_threads(cores := len(os.sched_getaffinity(0)))
    searcher = (
        builder.tree(int(data["leaves"]), 50, 250_000, spherical=bool(data["spherical"]))
        .score_ah(2, anisotropic_quantization_threshold=0.2)
        .reorder(10 * k)
        .build()
    )
    searcher.set_num_threads(cores)
    print(time.perf_counter() - start, flush=True)
    for line in sys.stdin:
        leaves, depth = json.loads(line)
        start = time.perf_counter()
        ids = searcher.search_batched_parallel(queries, k, depth, leaves)[0]
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, [own.tolist() for own in ids]]), flush=True)


if __name__ == "__main__":
    main()
