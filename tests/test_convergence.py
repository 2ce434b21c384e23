"""Trained to convergence, the softmax gives the true probabilities."""

import runpy

import pytest
import tensorflow as tf
from support import ROOT, SAMPLERS, both_modes, every_sampler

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
def test_in_batch_negatives_learn_the_probabilities(negatives):
    def loss(table, labels):
        inputs = tf.ones([len(labels), 1])
        return carls.in_batch_softmax_loss(table, labels[:, 0], inputs, num_sampled=negatives)

    assert divergence(Case(5, 0, 1, 1.7, steps=1000), loss) <= MOST_DIVERGENCE


@both_modes
@pytest.mark.one_store
@pytest.mark.parametrize("case", [Case(8, 6, 1, 1.7, 800), Case(50, 24, 3, 1.0, 800)], ids=str)
def test_the_hardest_negatives_learn_the_probabilities(case, sampler):
    def loss(table, labels):
        inputs = tf.ones([case.batch, 1])
        return table.sampled_softmax_loss(
            labels, inputs, case.num_samples, sampler=sampler, hardest=3
        )

    assert divergence(case, loss) <= MOST_DIVERGENCE
