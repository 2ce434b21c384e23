"""Trained to convergence, the softmax gives the true probabilities."""

import re
import runpy

import pytest
import tensorflow as tf
from support import ROOT, SAMPLERS, every_sampler

import carls_ops as carls

convergence = runpy.run_path(str(ROOT / "benchmarks/convergence.py"))
Case, divergence = convergence["Case"], convergence["divergence"]
MOST_DIVERGENCE = 0.005


def check(case, sampler):
    assert divergence(case, convergence["sampled_softmax"](case, sampler)) <= MOST_DIVERGENCE


@every_sampler
@pytest.mark.in_process("a server makes the same draws and losses")
def test_five_keys_learn_their_probabilities_from_many_samples(sampler):
    check(Case(5, 32, 1, 1.7, steps=400), sampler)


@pytest.mark.parametrize("shared", [True, False])
def test_every_store_learns_the_probabilities_of_several_positives(shared):
    check(Case(8, 8, 4, 2.0, steps=600), carls.samplers.uniform(shared=shared))


@every_sampler
@pytest.mark.one_store
@pytest.mark.half_of_the_samplers(1)
def test_small_and_larger_tables_learn_their_probabilities(sampler, request):
    larger = convergence["CASES"][-2:]
    if not request.config.getoption("--every-case"):
        larger = [larger[list(SAMPLERS.values()).index(sampler) % 3 % 2]]
    for case in (Case(2, 2, 1, 3.0), Case(8, 6, 4, 2.0, 8000), *larger):
        check(case, sampler)


@pytest.mark.one_store
def test_a_positive_that_is_seldom_drawn_is_not_pushed_down_by_the_others():
    check(Case(2000, 16, 4, 1.0, steps=3000, batch=256), carls.samplers.uniform(shared=False))


@pytest.mark.one_store
@pytest.mark.parametrize("negatives", [0, 32], ids=["in-batch", "mixed"])
def test_the_recipe_for_item_towers_learns_the_probabilities(negatives):
    page = (ROOT / "docs/training.md").read_text()
    recipe = {"tf": tf}
    exec(re.search(r"^def tower_loss.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], recipe)

    def loss(table, labels):
        labels, by_count = labels[:, 0], carls.samplers.frequency(power=1)
        candidates, rows = labels, table.lookup(labels)
        if negatives:
            drawn = table.sample_negatives(negatives).keys
            candidates = tf.concat([labels, drawn], 0)
            rows = tf.concat([rows, table.lookup(drawn, count=False)], 0)
        counts = tf.exp(table.log_expected_counts(candidates, len(labels), sampler=by_count))
        if negatives:
            counts += tf.exp(table.log_expected_counts(candidates, negatives))
        scores = tf.ones([len(labels), 1]) @ tf.transpose(rows)
        return recipe["tower_loss"](scores, candidates, tf.math.log(counts), table.padding_key)

    assert divergence(Case(5, 0, 1, 1.7, steps=1000), loss) <= MOST_DIVERGENCE
