"""Serves timings of ScaNN to learned.py. It runs in an environment without TensorFlow."""

import json
import os
import sys
import time

import numpy as np
import scann


def main() -> None:
    data = np.load(sys.argv[1])
    rows, queries = data["rows"], data["queries"]
    start = time.perf_counter()
    builder = scann.scann_ops_pybind.builder(rows, 10, "dot_product")
    searcher = (
        builder.tree(500, 50, training_sample_size=len(rows))
        .score_ah(2, anisotropic_quantization_threshold=0.2)
        .reorder(100)
        .build()
    )
    searcher.set_num_threads(len(os.sched_getaffinity(0)))
    print(time.perf_counter() - start, flush=True)
    for leaves in sys.stdin:
        start = time.perf_counter()
        ids, _ = searcher.search_batched_parallel(queries, leaves_to_search=int(leaves))
        print(json.dumps([time.perf_counter() - start, ids.tolist()]), flush=True)


if __name__ == "__main__":
    main()
