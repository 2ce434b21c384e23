"""Float64 arrays that know how far a float32 computation of them may be off.

A comparison then needs no tolerance of its own: it is exact for what was only copied, and wide only
where the arithmetic is ill-conditioned, as when Adagrad divides a cancelled sum by its own size.
"""

import numpy as np

# Twice what one operation loses, since the kernels may arrange a formula differently.
EPSILON = float(np.finfo(np.float32).eps)
# The kernels flush smaller numbers to zero.
TINY = float(np.finfo(np.float32).tiny)


class Rounded:
    __array_ufunc__ = None  # So that `array * rounded` comes here.

    def __init__(self, value, error=0.0):
        self.value = np.array(value, np.float64)
        self.error = np.zeros_like(self.value) + error

    def __getitem__(self, index):
        return Rounded(self.value[index], self.error[index])

    def __setitem__(self, index, other):
        self.value[index], self.error[index] = _parts(other)

    def __neg__(self):
        return Rounded(-self.value, self.error)

    def __add__(self, other):
        value, error = _parts(other)
        return _result(self.value + value, self.error + error)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        value, error = _parts(other)
        return _result(
            self.value * value, self.error * (abs(value) + error) + abs(self.value) * error
        )

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other):
        value, error = _parts(other)
        quotient = self.value / value
        least = np.maximum(abs(value) - error, TINY)
        return _result(quotient, (self.error + abs(quotient) * error) / least)

    def __matmul__(self, other):
        left, right = abs(self.value), abs(other.value)
        own = self.error + _loss_of_sum((left > 0).sum(-1, keepdims=True)) * left
        return _result(self.value @ other.value, own @ (right + other.error) + left @ other.error)

    @property
    def T(self):
        return Rounded(self.value.T, self.error.T)

    def reshape(self, *shape):
        return Rounded(self.value.reshape(shape), self.error.reshape(shape))

    def sum(self, axis=None, keepdims=False):
        total = self.value.sum(axis, keepdims=keepdims)
        own = self.error + _loss_of_sum(self.value.size / max(total.size, 1)) * abs(self.value)
        return Rounded(total, own.sum(axis, keepdims=keepdims))

    def sum_by(self, groups, count, terms=None):
        """Adds up the entries of the first axis that have the same number in `groups`.

        `terms` says how many additions each entry stands for, if not one.
        """
        total = Rounded(np.zeros((count, *self.value.shape[1:])))
        loss = _loss_of_sum(np.bincount(groups, terms)[groups])
        np.add.at(total.value, groups, self.value)
        np.add.at(total.error, groups, self.error + (loss * abs(self.value).T).T)
        return total

    def through(self, function):
        """Applies a function that only rises or only falls."""
        value = function(self.value)
        low, high = function(self.value - self.error), function(self.value + self.error)
        # A vectorised exp or log is good to a few roundings, not one.
        return _result(value, np.maximum(abs(low - value), abs(high - value)), roundings=4)

    def sqrt(self):
        return self.through(lambda x: np.sqrt(np.maximum(x, 0)))

    def log(self):
        return self.through(lambda x: np.log(np.maximum(x, TINY)))

    def norm(self):
        return (self * self).sum(-1).sum().sqrt()

    def check(self, actual, what):
        """Asserts that `actual` is a float32 result of this computation, and so finite."""
        actual = np.asarray(actual)
        assert actual.shape == self.value.shape, f"{what}: {actual.shape}, not {self.value.shape}"
        wrong = ~(abs(actual - self.value) <= self.error) | ~np.isfinite(actual)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{what}: {wrong.sum()} of {wrong.size} are wrong. At {list(at)} it is "
                f"{actual[at]:.9g}, not {self.value[at]:.9g} ± {self.error[at]:.2g}."
            )


def concatenate(parts):
    values, errors = zip(*map(_parts, parts), strict=True)
    return Rounded(np.concatenate(values), np.concatenate(errors))


def logarithm(value):
    """Returns the log of a float32 number, whose relative error has become an absolute one."""
    return Rounded(value, 4 * EPSILON * (1 + abs(value)))


def _parts(x):
    return (x.value, x.error) if isinstance(x, Rounded) else (x, 0.0)


def _result(value, error, roundings=1):
    return Rounded(value, error + roundings * EPSILON * abs(value) + TINY)


def _loss_of_sum(terms):
    """As a share of the terms' magnitudes. Equal terms may all be rounded the same way."""
    return EPSILON * (1 + terms / 2)
