"""A one-block character model on Matrix alone: forward, backward and AdamW are written out.

python examples/matrix_model.py [BACKEND]
"""

import sys

import numpy as np

import tensorlab as tl
from tensorlab import Matrix

TEXT = "the same program gives the same counts on every device. "
DIM, HIDDEN, HEADS, EPSILON = 32, 64, 4, 1e-5


def make_weights(vocabulary, length):
    shapes = {
        "tokens": (vocabulary, DIM),
        "positions": (length, DIM),
        "query": (DIM, DIM),
        "key": (DIM, DIM),
        "value": (DIM, DIM),
        "gamma": (1, DIM),
        "beta": (1, DIM),
        "hidden": (DIM, HIDDEN),
        "bias": (1, HIDDEN),
        "output": (HIDDEN, vocabulary),
    }
    weights = {name: Matrix(*shape) for name, shape in shapes.items()}
    for weight in weights.values():
        weight.randomize(-0.2, 0.2)
    weights["gamma"].fill(1)
    return weights


def forward_and_backward(w, ids, wanted):
    """The probabilities of the next characters, and the gradients of the mean cross-entropy."""
    x = w["tokens"].embedding_lookup(ids) + w["positions"]
    q, k, v = x @ w["query"], x @ w["key"], x @ w["value"]
    mixed = x + q.causal_self_attention(k, v, HEADS)
    normed = mixed.layer_norm(w["gamma"], w["beta"], EPSILON)
    before = (normed @ w["hidden"]).add_row_bias(w["bias"])
    hidden = before.apply_activation("gelu")
    probabilities = (hidden @ w["output"]).apply_softmax()

    d_logits = (probabilities - wanted).scale(1 / wanted.rows)
    d_before = (d_logits @ w["output"].transpose()) * before.apply_activation("gelu_derivative")
    d_norm = mixed.layer_norm_backward(w["gamma"], d_before @ w["hidden"].transpose(), EPSILON)
    d_attention = q.causal_self_attention_backward(k, v, d_norm.input, HEADS)
    gradients = {
        "output": hidden.transpose() @ d_logits,
        "hidden": normed.transpose() @ d_before,
        "bias": d_before.sum_rows(),
        "gamma": d_norm.gamma,
        "beta": d_norm.beta,
    }
    d_x = d_norm.input
    for name in ("query", "key", "value"):
        d_projection = getattr(d_attention, name)
        gradients[name] = x.transpose() @ d_projection
        d_x = d_x + d_projection @ w[name].transpose()
    gradients["positions"] = d_x
    gradients["tokens"] = d_x.embedding_gradient(ids, w["tokens"].rows)
    return probabilities, gradients


def update(weights, gradients, moments, step):
    """AdamW, clipped to a global norm that never leaves the device."""
    total_squares = Matrix(1, 1)
    for gradient in gradients.values():
        total_squares = total_squares + (gradient * gradient).sum_rows().transpose().sum_rows()
    config = tl.OptimizerUpdateConfig(
        "adamw",
        learning_rate=0.01,
        bias_correction1=1 - 0.9**step,
        bias_correction2=1 - 0.999**step,
        max_gradient_norm=1.0,
    )
    for name, weight in weights.items():
        weight.optimizer_update(gradients[name], *moments[name], total_squares, config)


def main(steps=60):
    tl.manual_seed(0)
    characters, codes = np.unique(list(TEXT), return_inverse=True)
    ids = Matrix.from_numpy(codes[:-1, None])
    wanted = Matrix.from_numpy(np.eye(len(characters))[codes[1:]])
    weights = make_weights(len(characters), ids.rows)
    moments = {name: (Matrix(*w.shape), Matrix(*w.shape)) for name, w in weights.items()}
    backend = tl.get_backend()
    before = backend.stats()
    for step in range(1, steps + 1):
        probabilities, gradients = forward_and_backward(weights, ids, wanted)
        update(weights, gradients, moments, step)
        if step % 20 == 0:
            seen = probabilities.to_numpy()
            print(f"step {step}: loss {-np.log(seen[range(ids.rows), codes[1:]]).mean():.3f}")
    print(TEXT[0] + "".join(characters[seen.argmax(axis=1)]))
    print(f"{(backend.stats() - before).transfers} transfers in {steps} steps on {backend.name}")


if __name__ == "__main__":
    with tl.use_backend(sys.argv[1] if len(sys.argv) > 1 else "auto"):
        main()
