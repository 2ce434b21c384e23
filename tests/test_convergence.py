"""The softmax learns the true probabilities. kernels/loss/convergence_test.cc has each sampler."""

import runpy

import pytest
import tensorflow as tf
from support import ROOT

import carls_ops as carls

convergence = runpy.run_path(str(ROOT / "benchmarks/convergence.py"))
Case, divergence = convergence["Case"], convergence["divergence"]
MOST_DIVERGENCE = 0.005


@pytest.mark.parametrize("shared", [True, False])
def test_every_store_learns_the_probabilities_of_several_positives(shared):
    case = Case(8, 8, 4, 2.0, steps=600)
    loss = convergence["sampled_softmax"](case, carls.samplers.uniform(shared=shared))
    assert divergence(case, loss) <= MOST_DIVERGENCE


@pytest.mark.one_store
@pytest.mark.parametrize("negatives", [0, 32], ids=["in-batch", "mixed"])
def test_in_batch_negatives_learn_the_probabilities(negatives):
    def loss(table, labels):
        inputs = tf.ones([len(labels), 1])
        return carls.in_batch_softmax_loss(table, labels[:, 0], inputs, num_sampled=negatives)

    assert divergence(Case(5, 0, 1, 1.7, steps=1000), loss) <= MOST_DIVERGENCE
