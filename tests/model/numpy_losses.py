"""The scores, draws and losses of a `NumpyTable`, with their gradients."""

from typing import NamedTuple

import numpy as np

from model.numpy_table import PADDING, Gradient, float32
from model.rounded import EPSILON, Rounded, logarithm


class Draw(NamedTuple):
    """The slots of `sampled_logits`, `[B, S]`, and the keys of a shared draw with none void."""

    keys: np.ndarray
    labels: np.ndarray
    log_counts: np.ndarray
    shared_keys: np.ndarray
    # The slots of the hardest negatives, and of the positives that would have been among them.
    certain: np.ndarray = np.False_

    @property
    def filled(self):
        return self.keys != PADDING

    @property
    def mask(self):
        return self.labels.any(-1)


class Loss(NamedTuple):
    """A loss's result, and the gradients of its weighted sum."""

    result: Rounded
    to_inputs: Rounded
    to_temperature: Rounded
    to_rows: Gradient


class Scores:
    """The score of each input for each row, in `matrix`."""

    def __init__(self, inputs, rows, similarity, temperature=1.0, biases=0):
        self.cosine, self.temperature = similarity == "cosine", float32(temperature)
        self.inputs, self.input_norms = self._scaled(Rounded(inputs))
        self.rows, self.row_norms = self._scaled(Rounded(rows))
        self.unbiased = self.inputs @ self.rows.T / self.temperature
        self.matrix = self.unbiased + biases if np.any(biases) else self.unbiased

    @classmethod
    def of_loss(cls, table, inputs, keys=slice(None), rows=None):
        options, rows = table.scenario, table.values.value[keys] if rows is None else rows
        return cls(inputs, rows, options.similarity, options.temperature, table.biases[keys])

    @classmethod
    def of_search(cls, table, queries, similarity):
        rows, similarity = table.values.value, similarity or table.similarity
        return cls(queries, rows, similarity, table.temperature, table.biases)

    def _scaled(self, vectors):
        if not self.cosine:
            return vectors, 1.0
        norms = (vectors * vectors).sum(-1, keepdims=True).sqrt()
        norms[norms.value == 0] = 1.0
        return vectors / norms, norms

    def gradients(self, slopes):
        """Returns those of the inputs, temperature and rows, and `Gradient.radial`."""
        to_inputs = slopes @ self.rows / self.temperature
        to_rows = slopes.T @ self.inputs / self.temperature
        pulls = slopes * self.unbiased
        radial = np.zeros(len(to_rows.value))
        if self.cosine:
            to_inputs = (to_inputs - pulls.sum(1)[:, None] * self.inputs) / self.input_norms
            to_rows = (to_rows - pulls.sum(0)[:, None] * self.rows) / self.row_norms
            radial = (abs(pulls.value) + pulls.error).sum(0) / self.row_norms.value[:, 0]
        return to_inputs, -pulls.sum(1).sum() / self.temperature, to_rows, radial


def check_draw(table, positives, draw):
    """Asserts that the slots are laid out, and corrected, as this table's sampler promises."""
    options, weights = table.scenario, table.sampling_weights()
    lists = [np.unique(keys[keys != PADDING]) for keys in positives]
    most = max(map(len, lists))
    assert not draw.log_counts[~draw.filled].any(), "A void slot has a correction."
    for own, keys, labels, log_counts in zip(lists, *draw[:3], strict=True):
        assert np.array_equal(labels, np.arange(len(keys)) < len(own)), "The labels are wrong."
        assert np.array_equal(np.sort(keys[labels]), own), "The positives are not the first slots."
        candidates, drawn = table.stored.copy(), keys[len(own) :]
        if options.shared:
            voided = np.where(np.isin(draw.shared_keys, own), PADDING, draw.shared_keys)
            assert np.array_equal(drawn, voided[len(own) :]), "The negatives are not shared."
            assert (draw.shared_keys[:most] == PADDING).all(), "A shared negative comes too early."
            drawn = draw.shared_keys[most:]
        else:
            candidates[own] = False
        wanted, drawn = len(drawn), drawn[drawn != PADDING]
        assert candidates[drawn].all(), "A negative is no candidate."
        if options.unique:
            assert len(set(drawn)) == len(drawn) == min(wanted, candidates.sum()), drawn
        else:
            assert len(drawn) == wanted * candidates.any(), "A slot was left unfilled."

        filled = keys != PADDING
        if not len(drawn) or (options.unique and len(drawn) == candidates.sum()):
            assert not log_counts.any(), "A draw of all keys or none has a correction."
        elif options.unique and not (options.shared and wanted == 1):
            assert (log_counts <= 0).all(), "A key's chance of being drawn is above 1."
        else:
            expected = wanted * weights[keys[filled]] / weights[candidates].sum()
            logarithm(np.log(expected)).check(log_counts[filled], "log_expected_counts")


def pool_weights(pull):
    return 0.5 + abs(pull[..., 0])


def pool_shares(scenario, keys, pull):
    return shares(keys, scenario.combiner, pool_weights(pull) if scenario.weighted else 1)


def shares(keys, combiner, weights):
    """Returns what each key's row is multiplied by."""
    weights = Rounded(weights * (keys != PADDING))
    if combiner == "sum":
        return weights[..., None]
    empty = (keys == PADDING).all(-1, keepdims=True)
    if combiner == "mean":
        return (weights / (weights.sum(-1, keepdims=True) + empty))[..., None]
    return (weights / ((weights * weights).sum(-1, keepdims=True) + empty).sqrt())[..., None]


def lookup_gradients(table, batch, loss):
    """Yields the gradient of each of the scenario's lookups that trains."""
    for lookup, keys, pull in zip(table.scenario.lookups, batch.keys, batch.pulls, strict=True):
        upstream = loss.to_inputs[np.indices(keys.shape)[0]] if lookup.tied else Rounded(pull)
        if table.scenario.pools(lookup):
            upstream *= pool_shares(table.scenario, keys, pull)
        if lookup.training is not False:
            yield Gradient.of_lookup(keys, upstream, lookup.count)


def sampled_loss(table, positives, inputs, draw, weights):
    """Returns the scenario's loss. `weights` are the gradient that arrives for its result."""
    options = table.scenario
    keys, places = np.unique(draw.keys, return_inverse=True)
    examples, places = np.indices(draw.keys.shape)[0], places.reshape(draw.keys.shape)
    rows = table.lookup(keys)
    scores = Scores.of_loss(table, inputs, keys, rows)
    slot_scores = scores.matrix[examples, places]
    trained = draw.filled & draw.mask[:, None]

    if options.objective == "logits":
        result, slopes = slot_scores - draw.log_counts, Rounded(weights)
        result[~draw.filled] = float32(-1e30)
    else:
        objective = {"softmax": _sampled_softmax, "sigmoid": _sampled_sigmoid}[options.objective]
        losses, slopes = objective(table, slot_scores, draw)
        divisor = max(draw.mask.sum(), 1) if options.reduction == "mean" else 1
        result = losses * draw.mask / divisor
        result = result if options.reduction == "none" else result.sum()
        slopes = slopes * np.reshape(weights, (-1, 1)) / divisor

    pairs = (examples * len(keys) + places)[trained]
    slopes = slopes[trained].sum_by(pairs, len(inputs) * len(keys)).reshape(len(inputs), -1)
    if not options.shared:  # The table adds an example's slots one by one, repeats included.
        slopes.error += EPSILON * draw.keys.shape[1] / 2 * abs(slopes.value)
    to_inputs, to_temperature, to_rows, radial = scores.gradients(slopes)
    counts = (positives.reshape(-1, 1) == keys).sum(0)
    radial *= not options.shared
    terms = np.bincount(places[trained], minlength=len(keys))
    gradient = Gradient(*(part[terms > 0] for part in (keys, counts, to_rows, terms, rows, radial)))
    _note_loss(gradient, table.scenario, slopes.sum(0)[terms > 0])
    return Loss(result, to_inputs, to_temperature, gradient)


def _note_loss(gradient, scenario, to_biases):
    gradient.similarity = scenario.similarity
    if scenario.bias:
        gradient.temperature, gradient.to_biases = scenario.temperature, to_biases


def margins_to_the_hardest(table, positives, inputs, hardest):
    """Returns how far each positive scores above the last of its example's `hardest` keys."""
    examples = np.arange(len(inputs))[:, None]
    last = hardest[examples, np.maximum((hardest != PADDING).sum(-1, keepdims=True) - 1, 0)]
    scores = Scores.of_loss(table, inputs).matrix
    return scores[examples, positives] - scores[examples, last]


def with_hardest(table, inputs, hardest, draw):
    """Makes negatives of the `hardest` keys, which `draw` has as positives."""
    hard = draw.labels & (draw.keys[..., None] == hardest[:, None]).any(-1)
    labels, taken = draw.labels & ~hard, draw.labels.sum(-1, keepdims=True)
    took_all = (draw.filled == draw.labels).all(-1, keepdims=True) & (table.stored.sum() <= taken)
    above = margins_to_the_hardest(table, draw.keys, inputs, hardest).value >= 0
    certain = hard | labels & (above | took_all) & hard.any(-1, keepdims=True)
    return draw._replace(labels=labels, log_counts=draw.log_counts * ~certain, certain=certain)


def exact_softmax_losses(table, positives, inputs):
    keys = np.arange(len(table.stored) - 1)
    labels = (positives[:, :, None] == keys).any(1)
    rows = table.lookup(keys, training=False)
    scores = Scores.of_loss(table, inputs, keys, rows).matrix
    examples, places = np.nonzero(labels)
    live = labels | table.stored[keys]
    terms = -log_softmax(scores[examples], live[examples])[np.arange(len(places)), places]
    return terms.sum_by(examples, len(inputs)) / np.maximum(labels.sum(-1), 1)


def exact_softmax_loss(table, positives, inputs, weights):
    """Returns each example's loss as it trains, with the gradients of their weighted sum."""
    keys = np.arange(len(table.stored) - 1)
    counts = (positives[:, :, None] == keys).sum(1)
    labels, rows = counts > 0, table.lookup(keys)
    scores = Scores.of_loss(table, inputs, keys, rows)
    mask = labels.any(-1, keepdims=True)
    live = labels | table.stored[keys] | ~mask
    log_probs = log_softmax(scores.matrix, live) * live
    targets = labels / np.maximum(labels.sum(-1, keepdims=True), 1)
    slopes = (log_probs.through(np.exp) * live - targets) * (mask * weights[:, None])
    to_inputs, to_temperature, to_rows, _ = scores.gradients(slopes)
    terms = (live & mask).sum(0)
    parts = keys, counts.sum(0), to_rows, terms, rows, 0 * terms
    gradient = Gradient(*(part[terms > 0] for part in parts))
    _note_loss(gradient, table.scenario, slopes.sum(0)[terms > 0])
    return Loss(-(log_probs * targets).sum(-1), to_inputs, to_temperature, gradient)


def log_softmax(logits, live):
    """Normalises over the `live` entries of the last axis. The others' results mean nothing."""
    largest = np.where(live, logits.value, -np.inf).max(-1, keepdims=True)
    shifted = (logits - largest) * live
    return shifted - (shifted.through(np.exp) * live).sum(-1, keepdims=True).log()


def _own_log_counts(table, draw):
    """Returns each slot's correction in its own term, as a positive."""
    options, expected = table.scenario, np.exp(draw.log_counts)
    if options.unique:
        return draw.log_counts
    if options.shared:
        return np.log(expected / (1 + (draw.keys[..., None] == draw.shared_keys).sum(-1)))
    undrawn = draw.labels | draw.certain
    others = table.stored.sum() - undrawn.sum(-1, keepdims=True)
    slot = np.where(others > 3, 1, 1 - 1 / np.maximum(others, 1))
    drew = (draw.filled & ~undrawn).any(-1, keepdims=True)
    return np.where(drew, -np.log1p(slot / expected), 0)


def _damped(log_shares, log_counts):
    """Returns the logs of another positive's weight in a term, and of its slope by `log_shares`."""
    log_variances = np.log(np.maximum(np.expm1(-log_counts.astype(float)), 1e-300))
    log_variances = np.where(log_counts < 0, log_variances, -1e30)

    def growth(logs):
        return np.maximum(np.logaddexp(logs + log_variances, np.log(0.5)), 0)

    def log_weights(logs):
        return np.where(growth(logs) > 0, np.log(0.5 + growth(logs)) - log_variances, logs)

    return log_shares.through(log_weights), log_shares - log_shares.through(growth)


def _sampled_softmax(table, scores, draw):
    """Returns each example's loss, and its slope by each score. Each positive has a term."""
    examples, places = np.nonzero(draw.labels)
    own = np.arange(draw.keys.shape[1]) == places[:, None]
    others = draw.labels[examples] & ~own
    live = draw.filled[examples] & ~others
    log_counts = draw.log_counts[examples]
    own_log_counts = _own_log_counts(table, draw) * ~draw.certain
    corrections = np.where(own, own_log_counts[examples], log_counts * ~others)
    logits = scores[examples] - logarithm(corrections)
    log_probs = log_softmax(logits, live)
    log_sums = (logits - log_probs)[own][:, None]
    # In units of that sum, for which the own slot stands.
    log_weights, log_pulls = (part * others for part in _damped(logits - log_sums, log_counts))
    log_totals = -log_softmax(log_weights, others | own)[own][:, None]
    pulls = ((log_pulls - log_totals) * others).through(np.exp) * others
    kept = -pulls.sum(-1, keepdims=True) + 1
    slopes = (log_probs * live).through(np.exp) * live * kept + pulls - own * 1.0
    batch, terms = len(draw.keys), np.maximum(draw.labels.sum(-1), 1)
    return (
        (log_totals[:, 0] - log_probs[own]).sum_by(examples, batch) / terms,
        slopes.sum_by(examples, batch) / terms[:, None],
    )


def _sampled_sigmoid(table, scores, draw):
    """Returns each example's loss, and its slope by each score."""
    options, slots = table.scenario, draw.keys.shape[1]
    offset = options.offset
    if offset is None:
        offset = logarithm(-np.log(max(table.stored.sum(), 1)) * options.correct)
    logits = scores - logarithm(draw.log_counts) * options.correct + offset
    signs = 1.0 - 2 * draw.labels
    entropies = (signs * logits).through(lambda x: np.logaddexp(0, x))
    slopes = logits.through(lambda x: np.exp(-np.logaddexp(0, -x))) - draw.labels * 1.0
    return (entropies * draw.filled).sum(-1) / slots, slopes / slots
