"""Serves timings of FBGEMM to ranking.py. It runs in an environment without TensorFlow."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm


def main() -> None:
    folder = Path(sys.argv[1])
    data = np.load(folder / "task.npz")
    # OpenMP has bound this thread to one core by now.
    torch.set_num_threads(len(os.sched_getaffinity(os.getppid())))
    dim = int(data["dim"])
    where = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(int(rows), dim, *where) for rows in data["sizes"]],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=float(data["rate"]),
        eps=float(data["epsilon"]),
    )
    for number, rows in enumerate(tables.split_embedding_weights()):
        rows.copy_(torch.from_numpy(data[f"rows_{number}"]))
    batches, offsets, upstream = (
        torch.from_numpy(data[name]) for name in ("batches", "offsets", "upstream")
    )

    def forward(number: int) -> torch.Tensor:
        with torch.no_grad():
            return tables(batches[number % len(batches)], offsets)

    def step(number: int) -> None:
        tables(batches[number % len(batches)], offsets).backward(upstream)

    step(0)
    np.save(folder / "after_a_step.npy", forward(0).numpy())
    print("ready", flush=True)
    for line in sys.stdin:
        work, number = line.split()
        start = time.perf_counter()
        {"forward": forward, "step": step}[work](int(number))
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()
