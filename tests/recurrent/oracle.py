"""Recurrent layers and their gradients as float64 NumPy loops, from the textbook formulas.

Each function returns its result and a function that takes the result's cotangent back.
"""

import functools

import jax
import numpy as np

from jaxops import RNNWeights


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _lstm(from_x, from_h, h, c, clip):
    i, f, g, o = np.split(from_x + from_h, 4, -1)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    raw = f * c + i * g
    new_c = np.clip(raw, *clip) if clip else raw

    def back(dh, dc):
        dc = (dc + dh * o / np.cosh(new_c) ** 2) * (raw == new_c)
        parts = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)]
        gates = np.concatenate([*parts, dh * np.tanh(new_c) * o * (1 - o)], -1)
        return gates, gates, 0, dc * f

    return o * np.tanh(new_c), new_c, back


def _gru(from_x, from_h, h, c, clip):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = np.split(from_x, 3, -1), np.split(from_h, 3, -1)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    n = np.tanh(x_n + r * h_n)

    def back(dh, dc):
        dn = dh * (1 - z) * (1 - n**2)
        both = [dn * h_n * r * (1 - r), dh * (h - n) * z * (1 - z)]
        return np.concatenate([*both, dn], -1), np.concatenate([*both, dn * r], -1), dh * z, dc

    return (1 - z) * n + z * h, c, back


def _tanh(from_x, from_h, h, c, clip):
    new = np.tanh(from_x + from_h)
    return new, c, lambda dh, dc: (dh * (1 - new**2), dh * (1 - new**2), 0, dc)


def _relu(from_x, from_h, h, c, clip):
    new = np.maximum(from_x + from_h, 0)
    return new, c, lambda dh, dc: (dh * (new > 0), dh * (new > 0), 0, dc)


def _direction(cell, x, weights, h, c, lengths, reverse, clip):
    """Takes step s of every sequence that has one, counting from the end where it starts."""
    cell = {"lstm": _lstm, "gru": _gru, "tanh": _tanh, "relu": _relu}[cell]
    b_ih, b_hh = (0 if bias is None else bias for bias in (weights.b_ih, weights.b_hh))
    h, c, y, tape = h.copy(), c.copy(), np.zeros((*x.shape[:2], h.shape[1]), x.dtype), []
    for step in range(max(lengths, default=0)):
        (who,) = np.nonzero(lengths > step)
        at, old = (lengths[who] - 1 - step if reverse else step, who), h[who]
        from_x, from_h = x[at] @ weights.w_ih + b_ih, old @ weights.w_hh + b_hh
        output, c[who], back = cell(from_x, from_h, old, c[who], clip)
        y[at] = h[who] = output if weights.w_hr is None else output @ weights.w_hr
        tape.append((at, who, old, output, back))

    def pull_back(dy, dh, dc):
        dx, dh, dc = np.zeros_like(x), dh.copy(), dc.copy()
        dw = {name: np.zeros_like(w) for name, w in weights._asdict().items() if w is not None}
        for at, who, old, output, back in reversed(tape):
            d_output, terms = dh[who] + dy[at], {}
            if weights.w_hr is not None:
                terms["w_hr"], d_output = output.T @ d_output, d_output @ weights.w_hr.T
            from_x, from_h, direct, dc[who] = back(d_output, dc[who])
            dx[at], dh[who] = from_x @ weights.w_ih.T, from_h @ weights.w_hh.T + direct
            terms |= {"w_ih": x[at].T @ from_x, "w_hh": old.T @ from_h}
            terms |= {"b_ih": from_x.sum(0), "b_hh": from_h.sum(0)}
            for name in dw:
                dw[name] += terms[name]
        return dx, RNNWeights(**dw), dh, dc

    return (y, h, c), pull_back


def layers(cell, x, params, state, lengths=None, *, reverse=False, cell_clip=None, extended=False):
    """`x` is time-major, and `state` a tuple. Returns (y, state) and the pull-back."""
    # To measure float64's own errors, the oracle needs more bits.
    wide = functools.partial(np.asarray, dtype=np.longdouble if extended else np.float64)
    x, params, state = jax.tree.map(wide, (x, params, state))
    lengths = np.full(x.shape[1], len(x)) if lengths is None else np.asarray(lengths, np.int64)
    h, c, tape = state[0].copy(), state[-1].copy(), []
    for layer, directions in enumerate(params):
        outputs = []
        for direction, weights in enumerate(directions):
            at, is_reversed = layer * len(directions) + direction, reverse or direction == 1
            (y, h[at], c[at]), back = _direction(
                cell, x, weights, h[at], c[at], lengths, is_reversed, cell_clip
            )
            outputs.append(y)
            tape.append(back)
        x = np.concatenate(outputs, -1)

    def pull_back(cotangents):
        dy, d_state = jax.tree.map(wide, cotangents)
        dh, dc, d_params = d_state[0].copy(), d_state[-1].copy(), []
        for layer, directions in reversed(list(enumerate(params))):
            parts, dy = np.split(dy, len(directions), -1), 0
            d_params.insert(0, [])
            for at, part in enumerate(parts, layer * len(directions)):
                dx, dw, dh[at], dc[at] = tape[at](part, dh[at], dc[at])
                dy = dy + dx
                d_params[0].append(dw)
        return dy, d_params, (dh, dc)[: len(state)]

    return (x, (h, c)[: len(state)]), pull_back
