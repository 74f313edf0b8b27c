"""Reference implementations: each optimizer's published formula in float64 NumPy, for one array.

A function that is named after an optimizer returns the next value of the parameter `p`. It takes the gradient `g`, a
dict `state` that it mutates, the step `t` (from 1), the learning rate `lr`, this leaf's weight decay `wd`, and
`is_weight`, which is false for a bias or a scalar. The remaining arguments have the optimizer's argument names.
"""

import numpy as np
from numpy.linalg import norm

INVERSE_ROOT_COEFFICIENTS = [
    (8.0966, -23.2481, 16.8506),
    (3.7142, -2.7238, 0.5202),
    (2.8253, -2.074, 0.4494),
    (2.0086, -1.3772, 0.3779),
]


def _compute_rms(x):
    return np.sqrt(np.mean(x**2))


def _update_moments(g, state, t, b1, b2):
    """Return the bias-corrected first and second moments."""
    state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
    state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
    return state["m"] / (1 - b1**t), state["v"] / (1 - b2**t)


def _compute_adam_direction(g, state, t, b1, b2, eps, amsgrad=False):
    m, v = _update_moments(g, state, t, b1, b2)
    if amsgrad:
        state["v_max"] = np.maximum(state.get("v_max", 0), state["v"])
        v = state["v_max"] / (1 - b2**t)
    return m / (np.sqrt(v) + eps)


def _compute_trust_ratio(p, update, is_weight, coefficient=1.0):
    return coefficient * norm(p) / norm(update) if is_weight and norm(p) and norm(update) else 1


def sgd(p, g, state, t, lr, wd, is_weight, momentum=0, dampening=0, nesterov=False):
    g = g + wd * p
    state["m"] = g if t == 1 or momentum == 0 else momentum * state["m"] + (1 - dampening) * g
    return p - lr * (g + momentum * state["m"] if nesterov else state["m"])


def adam(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8, amsgrad=False):
    return p - lr * _compute_adam_direction(g + wd * p, state, t, b1, b2, eps, amsgrad)


def adamw(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8, amsgrad=False):
    return p - lr * (_compute_adam_direction(g, state, t, b1, b2, eps, amsgrad) + wd * p)


def lamb(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-6):
    update = _compute_adam_direction(g, state, t, b1, b2, eps) + wd * p
    return p - lr * _compute_trust_ratio(p, update, is_weight) * update


def nadam(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8):
    g = g + wd * p
    _, v = _update_moments(g, state, t, b1, b2)
    mu = b1 * (1 - 0.5 * 0.96 ** (0.004 * np.arange(1, t + 2)))
    m = mu[-1] * state["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return p - lr * m / (np.sqrt(v) + eps)


def radam(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8):
    m, _ = _update_moments(g + wd * p, state, t, b1, b2)
    rho_max = 2 / (1 - b2) - 1
    rho = rho_max - 2 * t * b2**t / (1 - b2**t)
    if rho <= 5:
        return p - lr * m
    rectification = np.sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
    return p - lr * m * rectification * np.sqrt(1 - b2**t) / (np.sqrt(state["v"]) + eps)


def adamax(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8):
    g = g + wd * p
    m, _ = _update_moments(g, state, t, b1, b2)
    state["infinity_norm"] = np.maximum(b2 * state.get("infinity_norm", 0), abs(g) + eps)
    return p - lr * m / state["infinity_norm"]


def adagrad(p, g, state, t, lr, wd, is_weight, lr_decay=0, eps=1e-10):
    g = g + wd * p
    state["sum_of_squares"] = state.get("sum_of_squares", 0) + g**2
    return p - lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(state["sum_of_squares"]) + eps)


def adadelta(p, g, state, t, lr, wd, is_weight, rho=0.9, eps=1e-6):
    g = g + wd * p
    state["v"] = rho * state.get("v", 0) + (1 - rho) * g**2
    delta = np.sqrt(state.get("v_delta", 0) + eps) / np.sqrt(state["v"] + eps) * g
    state["v_delta"] = rho * state.get("v_delta", 0) + (1 - rho) * delta**2
    return p - lr * delta


def rmsprop(p, g, state, t, lr, wd, is_weight, decay=0.99, momentum=0, eps=1e-8):
    g = g + wd * p
    state["v"] = decay * state.get("v", 0) + (1 - decay) * g**2
    state["m"] = momentum * state.get("m", 0) + g / (np.sqrt(state["v"]) + eps)
    return p - lr * state["m"]


def adafactor(p, g, state, t, lr, wd, is_weight, decay_rate=0.8, eps=0):
    b2 = 1 - t**-decay_rate
    v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
    if g.ndim == 2:
        v = np.outer(v.mean(1), v.mean(0)) / max(v.mean(), eps)
    update = g / np.maximum(np.sqrt(v), eps)
    step_size = max(1e-3, _compute_rms(p)) * min(lr, t**-0.5)
    return p * (1 - lr * wd) - step_size * update / max(1, _compute_rms(update))


def lion(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.99):
    sign = np.sign(b1 * state.get("m", 0) + (1 - b1) * g)
    state["m"] = b2 * state.get("m", 0) + (1 - b2) * g
    return p - lr * (sign + wd * p)


def lars(p, g, state, t, lr, wd, is_weight, momentum=0.9):
    g = g + wd * p
    state["m"] = momentum * state.get("m", 0) + lr * _compute_trust_ratio(p, g, is_weight, 0.001) * g
    return p - state["m"]


def apply_newton_schulz(x, step_count=5):
    """Apply Muon's polynomial to the singular values, which is equivalent to iterating on the matrix `x`."""
    left, values, right = np.linalg.svd(x / norm(x), full_matrices=False)
    for _ in range(step_count):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def muon(p, g, state, t, lr, wd, is_weight, beta, adam_b2):
    if not is_weight:
        return adamw(p, g, state, t, lr, wd, is_weight, b2=adam_b2)
    state["m"] = beta * state.get("m", 0) + (1 - beta) * g
    nesterov_momentum = beta * state["m"] + (1 - beta) * g
    return p - lr * (0.2 * np.sqrt(max(p.shape)) * apply_newton_schulz(nesterov_momentum) + wd * p)


def _refresh_basis(gram, basis):
    """Run one step of orthogonal iteration, with the columns sorted by descending eigenvalue estimate."""
    product = gram / np.trace(gram) @ basis + 1e-6 * basis
    order = np.argsort(-np.diag(basis.T @ product))
    return np.linalg.qr(product[:, order]).Q


def soap(p, g, state, t, lr, wd, is_weight, b1, b2, precondition_frequency, eps=1e-8):
    if not is_weight:
        return adamw(p, g, state, t, lr, wd, is_weight, b1, b2, eps)
    left, right = state.get("bases", map(np.eye, g.shape))
    left_gram, right_gram = state.get("grams", (0, 0))
    state["grams"] = [b2 * left_gram + (1 - b2) * g @ g.T, b2 * right_gram + (1 - b2) * g.T @ g]
    update = left @ _compute_adam_direction(left.T @ g @ right, state, t, b1, b2, eps) @ right.T
    if t <= precondition_frequency or t % precondition_frequency == 0:
        state["bases"] = list(map(_refresh_basis, state["grams"], (left, right), strict=True))
        left_rotation = left.T @ state["bases"][0]
        right_rotation = right.T @ state["bases"][1]
        state["m"] = left_rotation.T @ state["m"] @ right_rotation
        state["v"] = (left_rotation**2).T @ state["v"] @ right_rotation**2
    return p - lr * (update + wd * p)


def _compute_inverse_root(gram, block_size):
    """Apply the iteration to the eigenvalues of each diagonal block, which is equivalent to iterating on the block."""
    gram = gram / (np.mean(np.diag(gram)) or 1) + 1e-4 * np.eye(len(gram))
    root = np.zeros_like(gram)
    for start in range(0, len(gram), block_size):
        block = slice(start, start + block_size)
        values, vectors = np.linalg.eigh(gram[block, block])
        iterate = np.sqrt(values / norm(values))
        if block_size > 1:
            for a, b, c in INVERSE_ROOT_COEFFICIENTS:
                iterate = a * iterate + b * iterate**3 + c * iterate**5
        root[block, block] = vectors * (iterate / np.sqrt(values)) @ vectors.T
    return root * np.sqrt(len(root)) / norm(root)


def compute_shampoo_direction(g, state, t, b1=0.9, b2=0.9, precondition_frequency=5, block_sizes=None):
    """Return Shampoo's direction at an RMS of 1. Each axis of `g` has its own diagonal block size."""
    roots = state.setdefault("roots", [np.eye(length) for length in g.shape])
    grams = state.setdefault("grams", [0, 0])
    should_recompute = t <= 2 * precondition_frequency or t % precondition_frequency == 0
    whitened_grads = g @ roots[1], g.T @ roots[0]
    for axis, block_size in enumerate(block_sizes or g.shape):
        decay = b2 if block_size > 1 else 1 - (1 - b2) / 4
        grams[axis] = decay * grams[axis] + (1 - decay) * whitened_grads[axis] @ whitened_grads[axis].T
        if should_recompute or block_size == 1:
            roots[axis] = _compute_inverse_root(grams[axis], block_size)
    state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
    nesterov_momentum = b1 * state["m"] + (1 - b1) * g
    direction = roots[0] @ nesterov_momentum @ roots[1]
    row_mean_squares = np.mean(direction**2, axis=1)
    weighted_rms = np.sqrt(np.average(row_mean_squares, weights=row_mean_squares))
    return direction / weighted_rms * min(1, norm(g) / norm(nesterov_momentum))


def shampoo(p, g, state, t, lr, wd, is_weight, b1, b2, adam_b2, precondition_frequency):
    if not is_weight:
        return adamw(p, g, state, t, lr, wd, is_weight, b1, adam_b2)
    return p - lr * (0.2 * compute_shampoo_direction(g, state, t, b1, b2, precondition_frequency) + wd * p)


def schedule_free_adamw(p, g, state, t, lr, wd, is_weight, b1=0.9, b2=0.999, eps=1e-8):
    """As in the paper, `z` is the base sequence and `x` is its average."""
    state["z"] = state.get("z", p) - lr * (_compute_adam_direction(g, state, t, 0, b2, eps) + wd * p)
    state["x"] = (1 - 1 / t) * state.get("x", p) + state["z"] / t
    return b1 * state["x"] + (1 - b1) * state["z"]


def _compute_auto_update(path, p, g, state, t, wd, pretrained):
    if p.ndim == 1:
        _, v = _update_moments(g, state, t, 0.9, 0.99)
        nesterov_momentum = 0.9 * state["m"] / (1 - 0.9 ** (t + 1)) + 0.1 * g / (1 - 0.9**t)
        return (0.15 if "norm" in path else 0.5) * nesterov_momentum / np.sqrt(v)
    row_count, column_count = p.shape
    if "embedding" in path:
        min_rms = (1 if pretrained else 2) * column_count**-0.5
        block_sizes = (1, column_count)
    else:
        min_rms = row_count**-0.5
        block_sizes = p.shape
    initial_rms = state.setdefault("initial_rms", _compute_rms(p))
    return max(initial_rms, min_rms) * compute_shampoo_direction(g, state, t, block_sizes=block_sizes) + wd * p


def auto(params, grads_by_step, total_steps, pretrained, scale):
    """Return the final parameters. Unlike the other formulas, this takes all leaves, by path, and all steps."""
    states = {path: {} for path in params}
    warmup_steps = total_steps // 20
    search_steps = total_steps // 3 + 1
    peak_decay = 0.15 if any("norm" in path for path in params) else 0.01
    previous_params = params
    search_scale = 1
    max_search_scale = 100
    for t, grads in enumerate(grads_by_step, 1):
        schedule_value = max(0, min(t / (warmup_steps + 1), (total_steps + 1 - t) / (total_steps - warmup_steps)))
        if pretrained:
            slope = sum(np.sum(grads[path] * (p - previous_params[path])) for path, p in params.items())
            log_step_size = min(1 / 3, np.sqrt(3 / search_steps))
            search_scale = np.clip(search_scale * np.exp(-np.sign(slope) * log_step_size), 1, max_search_scale)
            if t == search_steps:
                max_search_scale = search_scale
        lr = scale * schedule_value * (0.011 * search_scale if pretrained else 1.1) / np.sqrt(total_steps)
        wd = 0 if pretrained else peak_decay * schedule_value
        clip_divisor = max(1, np.sqrt(sum(np.sum(g**2) for g in grads.values())))
        previous_params = params
        params = {
            path: p - lr * _compute_auto_update(path, p, grads[path] / clip_divisor, states[path], t, wd, pretrained)
            for path, p in params.items()
        }
    return params
