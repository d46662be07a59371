"""Gradients through writes, against differences of the same program, and what slices cost."""

import numpy as np
import pytest

import tensorlab as tl


def rows(x, h):
    out = tl.zeros_like(x)
    for t in range(3):
        h = tl.tanh(h + x[t])
        out[t] = h
    return out


def overwritten(x, h):
    y = x * 2
    y[1:, ::-1] = h
    y[0, 1] = 5
    y[2] = y[0]
    return y


def through_views(x, h):
    out = tl.zeros_like(x)
    early, spread = out.T[1:], tl.broadcast_to(out[1], (2, 4))
    out[1][:] = h
    out.reshape(-1)[::5].copy_(x[:, 0])
    tl.split(out, 3)[2][...] = x[1] * h
    return early, spread, out


def repeated_indices(x, h):
    y = x * x
    y[[2, 0, 2]] = x * h
    y[[0, 1], [1, 1]] = h[0]
    return y


def masked(x, h):
    y = x * x
    y[x[:, 0] > 0] = h
    y[x < -0.5] = 0
    return y


def accumulated(x, h):
    out, total = tl.ones_like(x), tl.ones_like(h)
    out[0] *= h
    out[0] += x[1]
    total *= h
    return out, total


def images(x, h):
    y = tl.max_pool2d(x.reshape(1, 3, 2, 2), 1)
    part = y[0, 1]
    y[:, 1, 0] = h[:2]
    y[0, 1:, 1, 1] = h[2:]
    return y, part


PROGRAMS = [rows, overwritten, through_views, repeated_indices, masked, accumulated, images]


def loss_of(program):
    def loss(x, h):
        found = program(x, h)
        return sum(tl.sin(y + 1).sum() for y in (found if isinstance(found, tuple) else [found]))

    return loss


def operands():
    return tl.randn((3, 4), requires_grad=True), tl.randn((4,), requires_grad=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_first_and_second_derivatives(backend, program):
    loss, (x, h) = loss_of(program), operands()

    def slopes(x, h):
        with tl.engine.state.changed(grad_enabled=True):
            x, h = (t if t.requires_grad else t.requires_grad_() for t in (x, h))
            return tl.grad(loss(x, h), [x, h], create_graph=True)

    tl.testing.gradcheck(loss, x, h, tolerance=1e-5)
    tl.testing.gradcheck(slopes, x, h, tolerance=1e-4, samples=4)


@pytest.mark.parametrize("program", PROGRAMS)
def test_compiled(program):
    loss = loss_of(program)
    compiled = tl.compile(loss)
    for _ in range(3):
        inputs = operands()
        for a, b in zip(*(tl.grad(f(*inputs), inputs) for f in (loss, compiled)), strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-5)
    assert compiled.captures == 1


def test_a_compiled_write_to_an_argument_runs_eagerly():
    write = tl.compile(lambda out, h: out.__setitem__(0, h * 2))
    with pytest.warns(RuntimeWarning, match="from outside"):
        for _ in range(4):
            out, h = tl.zeros((2, 2)), tl.ones((2,), requires_grad=True)
            write(out, h)
            assert tl.grad(out.sum(), h)[0].tolist() == [2, 2]


def test_a_leaf_that_is_a_view_is_not_overwritten():
    x = tl.zeros((4,)).reshape(2, 2).requires_grad_()
    with pytest.raises(tl.AutogradError, match="no_grad"):
        x[0][0] = 1.0


def test_retain_grad_follows_a_write():
    y = tl.ones((2,), requires_grad=True) * 2
    y.retain_grad()
    y[0] = 3.0
    (y * y).sum().backward()
    assert y.grad.tolist() == [6, 4]


@pytest.mark.parametrize(
    "read", [lambda z, t: z[:, t], lambda z, t: z[:, [t]][:, 0], lambda z, t: tl.take(z, t, 1)]
)
def test_the_cost_of_t_reads_and_writes_grows_as_t(read):
    def traffic(steps):
        z, out = tl.ones((8, steps, 16), requires_grad=True), tl.zeros((steps, 8, 16))
        for t in range(steps):
            out[t] = read(z, t) * 2
        with tl.profile() as profile:
            out.sum().backward()
        assert np.all(z.grad.numpy() == 2)
        return sum(work.bytes for work in profile.work_by_op().values())

    assert traffic(100) < 2.1 * traffic(50)


def test_grad_goes_through_a_view_whose_owner_was_written_since():
    x = tl.tensor([1.0, 2.0, 3.0], requires_grad=True)
    y = x * 2
    view = y[:2]
    y[0] = x[2]
    assert tl.grad((view * 3).sum(), x)[0].tolist() == [0, 6, 3]
