"""Builds maxima, softmaxes and attention over segments, in many spellings and with near misses.

Their floats have so few values that many tie.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_sum

from tests.programs.sum_checks import halves, pick

NODES, TARGETS, EDGES, HEADS = 7, 9, 24, 2
SPECIALS = ["none", "none", "-inf", "inf", "nan"]


def _pick(rng, *options):
    return pick(rng, options)


def _with_specials(rng, array, special):
    if special == "none":
        return array
    share = 0.5 if special == "-inf" else 0.08
    return np.where(rng.random(array.shape) < share, np.float32(special), array)


def _ids(rng, shape, rows, *, strays):
    """They leave the last row but one empty. Strays are negative, or out of range."""
    ids = rng.integers(-rows - 2, rows + 2, shape) if strays else rng.integers(0, rows, shape)
    return np.where(ids % rows == rows - 2, 0, ids).astype(np.int32)


def _read(table, ids, how):
    if how == "take":
        return jnp.take(table, ids, axis=0)
    if how == "fill":
        return table.at[ids].get(mode="fill", fill_value=0.5)
    return table.at[ids].get(mode=how)


def mapped_over(function, how):
    """Over two examples, which have their own "floats", their own "ids", or "both"."""
    axes = [0 if how in (part, "both") else None for part in ("floats", "ids")]
    return jax.vmap(function, axes) if how else function


def _batch(mapped, part):
    return (2,) if mapped in (part, "both") else ()


@dataclasses.dataclass(frozen=True)
class Extremum:
    method: str
    base: str
    mode: str | None
    read: str | None  # how the values are gathered, or "alone"
    padding: float | None
    row: tuple[int, ...]
    special: str
    mapped: str | None
    claims_sorted: bool

    @classmethod
    def draw(cls, rng):
        return cls(
            method=_pick(rng, "max", "min"),
            base=_pick(rng, "segment", "segment", "array", "zeros"),
            mode=_pick(rng, None, None, "drop", "clip"),
            read=_pick(rng, "alone", "alone", None, None, "clip", "take", "fill"),
            padding=_pick(rng, None, None, -np.inf, -1.0),
            row=_pick(rng, (), (3,), (8,), (2, 10)),
            special=_pick(rng, *SPECIALS),
            mapped=_pick(rng, None, None, None, "floats", "ids", "both"),
            claims_sorted=rng.random() < 0.3,
        )

    def arguments(self, rng):
        batch, edges = _batch(self.mapped, "floats"), (*_batch(self.mapped, "ids"), EDGES)
        x = halves(rng, (*batch, EDGES if self.read == "alone" else NODES, *self.row))
        base = halves(rng, (*batch, TARGETS, *self.row))
        floats = [_with_specials(rng, array, self.special) for array in (x, base)]
        # Before jax 0.12, the derivative of a clipped maximum forgets to count the clipped ids.
        targets = _ids(rng, edges, TARGETS, strays=self.mode != "clip")
        return floats, (_ids(rng, edges, NODES, strays=True), targets, rng.random(edges) < 0.7)

    def __call__(self, floats, ids):
        return mapped_over(self._one, self.mapped)(floats, ids)

    def _one(self, floats, ids):
        (x, base), (sources, targets, mask) = floats, ids
        values = x if self.read == "alone" else _read(x, sources, self.read)
        if self.padding is not None:
            values = jnp.where(mask.reshape(-1, *[1] * len(self.row)), values, self.padding)
        options = {"mode": self.mode, "indices_are_sorted": self.claims_sorted}
        if self.base == "segment":
            return getattr(jax.ops, f"segment_{self.method}")(values, targets, TARGETS, **options)
        base = base if self.base == "array" else jnp.zeros_like(base)
        return getattr(base.at[targets], self.method)(values, **options)


SHIFTS = {
    "plain": lambda logits, ids: segment_max(logits, ids, TARGETS)[ids],
    "stopped": lambda logits, ids: lax.stop_gradient(segment_max(logits, ids, TARGETS))[ids],
    "stopped first": lambda logits, ids: segment_max(lax.stop_gradient(logits), ids, TARGETS)[ids],
    "stopped last": lambda logits, ids: lax.stop_gradient(segment_max(logits, ids, TARGETS)[ids]),
    "guarded": lambda logits, ids: _finite_or_zero(segment_max(logits, ids, TARGETS))[ids],
}
QUOTIENTS = {
    "plain": lambda powers, totals, ids: powers / totals[ids],
    "reciprocal": lambda powers, totals, ids: (1 / totals)[ids] * powers,
    "power": lambda powers, totals, ids: powers * totals[ids] ** -1,
    "epsilon": lambda powers, totals, ids: powers / (totals[ids] + 1e-9),
    "floor": lambda powers, totals, ids: powers / jnp.maximum(totals, 1e-6)[ids],
}
# What divides the weighted sum, if the weights are not divided.
DIVISORS = {
    "totals": lambda totals: totals,
    "totals and epsilon": lambda totals: totals + 1e-9,
    "totals or floor": lambda totals: jnp.maximum(totals, 0.5),
}
# Each is no softmax, or not only one, so that attention must not take it.
NEAR_MISSES = (
    *("large epsilon", "other maxima", "other totals", "no shift", "half the shift"),
    *("stopped totals", "weights returned", "totals returned", "other targets", "squared"),
)


def _finite_or_zero(array):
    return jnp.where(jnp.isfinite(array), array, 0)


@dataclasses.dataclass(frozen=True)
class Attention:
    logits: str
    shift: str
    quotient: str
    messages: str
    read: str | None
    width: int
    has_bias: bool
    has_base: bool
    strays: bool
    special: str
    mapped: str | None
    near_miss: str | None = None

    @classmethod
    def draw(cls, rng):
        return cls(
            logits=_pick(rng, "sum", "divided", "einsum", "root", "given", "other keys"),
            shift=_pick(rng, *SHIFTS),
            quotient=_pick(rng, "plain", *QUOTIENTS),
            messages=_pick(rng, "product", "einsum", "flat", "repeated"),
            read=_pick(rng, None, None, None, "clip", "fill"),
            width=_pick(rng, 4, 6),
            has_bias=rng.random() < 0.6,
            has_base=rng.random() < 0.2,
            strays=rng.random() < 0.4,
            special=_pick(rng, "-inf", *SPECIALS),
            mapped=_pick(rng, None, None, None, "floats", "both"),
        )

    @property
    def has_keys(self):
        return self.logits not in ("given", "other keys")

    def arguments(self, rng):
        batch, edges = _batch(self.mapped, "floats"), (*_batch(self.mapped, "ids"), EDGES)
        rows = TARGETS, NODES, NODES, TARGETS
        tables = [halves(rng, (*batch, count, HEADS * self.width)) for count in rows]
        bias = _with_specials(rng, halves(rng, (*batch, EDGES, HEADS)), self.special)
        ids = [_ids(rng, edges, count, strays=self.strays) for count in (NODES, TARGETS, TARGETS)]
        return [*tables, bias], ids

    def __call__(self, floats, ids):
        return mapped_over(self._one, self.mapped)(floats, ids)

    def _rows(self, table, ids):
        return _read(table, ids, self.read).reshape(EDGES, HEADS, self.width)

    def _logits(self, query, key, bias, sources, targets, others):
        if self.logits == "given":
            return bias
        query = self._rows(query, targets)
        key = self._rows(key, others if self.logits == "other keys" else sources)
        if self.logits == "einsum":
            logits = 0.5 * jnp.einsum("ehd,ehd->eh", key, query)
        else:
            divisor = {"divided": 4, "root": jnp.sqrt(3.0)}.get(self.logits)
            logits = (query * key).sum(-1) if divisor is None else (query * key).sum(-1) / divisor
        return logits + bias if self.has_bias else logits

    def weights(self, logits, targets, others):
        """And the totals. With one of the DIVISORS, the weights are not yet divided."""
        miss = self.near_miss
        shifts = SHIFTS[self.shift](logits, others if miss == "other maxima" else targets)
        powers = jnp.exp(logits - {"no shift": 0, "half the shift": shifts / 2}.get(miss, shifts))
        totals = segment_sum(powers, others if miss == "other totals" else targets, TARGETS)
        changed = {"large epsilon": totals + 0.25, "stopped totals": lax.stop_gradient(totals)}
        powers = powers * powers if miss == "squared" else powers
        totals = changed.get(miss, totals)
        if self.quotient in DIVISORS:
            return powers, totals
        return QUOTIENTS[self.quotient](powers, totals, targets), totals

    def _divided(self, sums, totals):
        divide = DIVISORS[self.quotient]
        if self.messages == "repeated":
            return sums / jnp.repeat(divide(totals), self.width, axis=1)
        return sums.reshape(TARGETS, HEADS, self.width) / divide(totals[..., None])

    def _messages(self, weights, value, sources):
        if self.messages == "repeated":
            return _read(value, sources, self.read) * jnp.repeat(weights, self.width, axis=1)
        rows = self._rows(value, sources)
        if self.messages == "einsum":
            return jnp.einsum("eh,ehd->ehd", weights, rows)
        product = weights[..., None] * rows
        return product.reshape(EDGES, -1) if self.messages == "flat" else product

    def _one(self, floats, ids):
        (query, key, value, base, bias), (sources, targets, others) = floats, ids
        logits = self._logits(query, key, bias, sources, targets, others)
        weights, totals = self.weights(logits, targets, others)
        messages = self._messages(weights, value, sources)
        into = others if self.near_miss == "other targets" else targets
        if self.has_base:
            base = base.reshape(TARGETS, *messages.shape[1:])
            out = base.at[into].add(messages, wrap_negative_indices=False)
        else:
            out = segment_sum(messages, into, TARGETS)
        if self.quotient in DIVISORS:
            out = self._divided(out, totals)
        return out, {"weights returned": weights, "totals returned": totals}.get(self.near_miss)
