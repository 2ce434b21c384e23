"""Fits `implicit`'s ALS for recommending.py. It runs in an environment without TensorFlow."""

import json
import sys
import time

import numpy as np
from implicit.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits


def main() -> None:
    source, target, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    data, half_life = np.load(source), settings.pop("half_life", np.inf)

    def matrix(rows: np.ndarray, items: np.ndarray, weights: np.ndarray) -> sparse.csr_matrix:
        """Each cell is a confidence: 1 for being there, and more for recent and frequent events."""
        shape = rows.max() + 1, int(data["item_count"])
        cells = sparse.csr_matrix((weights, (rows, items)), shape, np.float32)
        cells.data = 1 + alpha * cells.data
        return cells

    alpha = settings.pop("alpha")
    events = matrix(data["rows"], data["items"], 0.5 ** (data["ages"] / half_life))
    threadpool_limits(1, "blas")  # As its authors ask: it has threads of its own.
    model = AlternatingLeastSquares(random_state=0, **settings)
    start = time.perf_counter(), time.process_time()
    model.fit(events, show_progress=False)
    seconds = time.perf_counter() - start[0], time.process_time() - start[1]

    if is_basket := "given_rows" in data:
        known = matrix(data["given_rows"], data["given_items"], np.ones(len(data["given_rows"])))
        asked = np.arange(known.shape[0])
    else:
        asked = data["asked"]
        known = events[asked]
    best = model.recommend(
        asked, known, int(data["k"]), not data["repeats"], recalculate_user=is_basket
    )[0]
    np.savez(target, best=best, seconds=seconds)


if __name__ == "__main__":
    main()
