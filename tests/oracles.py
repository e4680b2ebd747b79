"""Float64 answers that share no code with the library."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def unrolled(function, shape):
    """The (in, out) matrix of a linear or affine function of a batch of examples of this shape."""
    size = int(np.prod(shape))
    basis = np.eye(size + 1, size, dtype=np.float32).reshape(size + 1, *shape)
    with jax.default_matmul_precision("highest"):
        outputs = np.asarray(jax.jit(function)(basis), float).reshape(size + 1, -1)
    return outputs[:-1] - outputs[-1]


def spectral(matrix):
    if min(np.shape(matrix)) > 1000:
        return svds(csr_array(matrix, dtype=float), 1, return_singular_vectors=False)[0]
    return np.linalg.norm(np.asarray(matrix, float), 2)


def group(matrix):
    return np.linalg.norm(np.asarray(matrix, float), axis=0).sum()


def complexity(matrices, references=None):
    """R_A as the paper writes it."""
    s = np.array([spectral(matrix) for matrix in matrices])
    references = references or [0] * len(matrices)
    b = np.array([group(a - m) for a, m in zip(matrices, references, strict=True)])
    return s.prod() * np.sum((b / s) ** (2 / 3)) ** 1.5


def with_spectrum(values, seed=0):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((len(values),) * 2))[0] for _ in range(2))
    return ((u * values) @ v).astype(np.float32)


def holds(interval, truth, rtol=1e-3):
    lower, upper = map(float, interval)
    return lower <= truth <= upper <= lower * (1 + rtol)


def steepest_slope(function, shape, starts=16, steps=40):
    """The largest Jacobian norm met by gradient ascent on the input and a direction."""

    def slope(x, v):
        return jnp.linalg.norm(jax.jvp(function, (x[None],), (v[None],))[1]) / jnp.linalg.norm(v)

    def ascend(point, _):
        value, (dx, dv) = jax.value_and_grad(slope, (0, 1))(*point)
        x, v = point
        x += 0.2 * dx / (jnp.linalg.norm(dx) + 1e-9)
        v = v / jnp.linalg.norm(v) + 3 * dv / (jnp.linalg.norm(dv) + 1e-9)
        return (x, v), value

    points = normal(1, starts, *shape), normal(2, starts, *shape)
    with jax.default_matmul_precision("highest"):
        values = jax.jit(jax.vmap(lambda p: jax.lax.scan(ascend, p, length=steps)[1]))(points)
    return float(np.nanmax(values))


def mlp(kernels, x):
    for kernel in kernels[:-1]:
        x = jax.nn.relu(x @ kernel)
    return x @ kernels[-1]


def mlp_kernels(*widths, seed=0):
    pairs = enumerate(zip(widths, widths[1:], strict=False))  # noqa: RUF007
    return [normal(seed + i, a, b, scale=a**-0.5) for i, (a, b) in pairs]


class Compilations:
    """Counts XLA compilations inside a `with` block."""

    count = 0

    def _listen(self, event, duration, **_):
        self.count += event.endswith("backend_compile_duration")

    def __enter__(self):
        jax.monitoring.register_event_duration_secs_listener(self._listen)
        return self

    def __exit__(self, *_):
        jax.monitoring.unregister_event_duration_listener(self._listen)
