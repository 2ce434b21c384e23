"""Random programs, under random options, against a table in NumPy.

A seed draws a `Scenario`, and a `Run` takes random actions on a real table and a `NumpyTable`.
After each it compares all their state. The model then takes over the table's float32 values, so
that no error builds up. To try more seeds than CI does:

    python tests/test_model.py --minutes 30 --first-seed 1000

A new feature joins with an option in `Scenario`, its rule in `NumpyTable` and an action in `Run`.
"""

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
import traceback

import pytest
import tensorflow as tf
from model.restarting import Restarting
from model.run import Run
from model.scenarios import Scenario
from servers import tables_on

pytestmark = pytest.mark.one_store

# Few sharded ones, which are slow. 43 has clip_norm with cosines of per-example negatives.
SEEDS = [43, 183, 345, 268, 241, 243, 290, 261, 20]
PASSES, LARGE_PASSES = 200, 20


def play(seed, large=False):
    scenario = Scenario.drawn(seed).enlarged() if large else Scenario.drawn(seed)
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        # Two clients need an address in common, which `tables_on` would not give them.
        server = (
            stack.enter_context(Restarting(directory, scenario.on_disk))
            if scenario.store == "remote"
            else None
        )
        stack.enter_context(tables_on("local" if server else scenario.store))
        run = Run(scenario, server, directory)
        try:
            run.play(LARGE_PASSES if large else PASSES)
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError(
                f"Seed {seed} failed in pass {run.passes}: {error}\n"
                f"The last actions: {', '.join(run.log[-8:])}\n{run.scenario}\n"
                f"To repeat it: python tests/test_model.py --first-seed {seed}{' --large' * large}"
            ) from error
    return run


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{Scenario.drawn(seed).store}-{seed}")
def test_a_table_behaves_as_the_numpy_table(seed):
    play(seed)


def test_a_table_with_an_index_behaves_as_the_numpy_table():
    assert min(play(20, large=True).recalls) < 1, "The index was never used."


def test_the_seeds_draw_every_choice_of_every_option():
    scenarios = [Scenario.drawn(seed) for seed in SEEDS]
    for name, choices in Scenario.choices().items():
        assert {getattr(scenario, name) for scenario in scenarios} == set(choices), name


def main():
    parser = argparse.ArgumentParser(description="Tries one seed after another.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=0, help="by default, it tries one seed")
    parser.add_argument("--large", action="store_true", help="tables that have a search index")
    arguments = parser.parse_args()
    tf.get_logger().setLevel("ERROR")  # Each new table is traced, which it would warn of.
    deadline = time.monotonic() + 60 * arguments.minutes
    passed, steps, failed = 0, 0, []
    for seed in itertools.count(arguments.first_seed):
        try:
            steps += play(seed, arguments.large).passes
            passed += 1
        except AssertionError:
            failed.append(seed)
            traceback.print_exc()
        if time.monotonic() >= deadline:
            break
    print(f"{passed} scenarios with {steps} training steps passed. Failed seeds: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
