"""All that depends on the kind of device, or on jax's version.

Inside a computation, `by_platform` picks a form when the computation is lowered. So the right form
runs wherever the arrays live, and an export for another platform holds that platform's form. The
other functions answer questions that the host must settle before anything is traced.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

Result = TypeVar("Result")

_MOST_UNTHREADED_ROWS = 63
_CPU_BATCH_ENTRIES = 2**18
_ACCELERATOR_BATCH_ENTRIES = 2**23


def by_platform(
    *arguments: Any, cpu: Callable[..., Result], accelerator: Callable[..., Result]
) -> Result:
    """Calls the form of a function that suits the platform it is lowered for.

    Both forms are traced, and only one is compiled.

    Args:
        *arguments: Pytrees of arrays, for either form.
        cpu: The form for a CPU.
        accelerator: The form for GPUs and TPUs. It returns the same shapes and dtypes.

    Returns:
        What the chosen form returns.

    >>> float(by_platform(3.0, cpu=lambda x: x + x, accelerator=lambda x: 2 * x))
    6.0
    """
    if cpu is accelerator:
        return cpu(*arguments)
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def unfused(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, which XLA's compiler for CPUs may not fuse with its neighbours.

    Fused into a loop's other arithmetic, a depthwise convolution makes `measure` take more than
    twice as long. That compiler ignores `lax.optimization_barrier`, but fuses nothing across a
    branch. So this adds one, which is taken only if the first array starts with NaN.

    Args:
        function: Returns one array, which is all NaN if that branch is taken.
        *arrays: Its float32 arguments.

    Returns:
        The function's result. Its derivatives are taken without the branch, which could not be
        transposed once `vmap` has made it a selection.
    """

    @jax.custom_jvp
    def behind_a_branch(*arrays: jax.Array) -> jax.Array:
        shape = jax.eval_shape(function, *arrays).shape

        def all_nan(*arrays: jax.Array) -> jax.Array:
            # Under shard_map both branches must vary between the same devices, so use every array.
            return jnp.broadcast_to(math.prod(array.ravel()[0] for array in arrays), shape)

        return lax.cond(jnp.isnan(arrays[0].ravel()[0]), all_nan, function, *arrays)

    behind_a_branch.defjvp(functools.partial(jax.jvp, function))
    return behind_a_branch(*arrays)


def cpu_vector_products_are_slow() -> bool:
    """Whether this jax needs help with the product of a vector and a matrix on a CPU.

    From jax 0.12 on, the plain product makes a monitor's update on an MLP take ten times as long as
    one with a second row of zeros. On earlier versions the plain product is the faster.
    """
    return jax.__version_info__ >= (0, 12)


def are_positive_definite(matrices: jax.Array) -> jax.Array:
    """Whether all of many small Hermitian matrices have a Cholesky factorization.

    Args:
        matrices: Of shape `(count, size, size)`. The size should not be far above 64.

    Returns:
        A boolean scalar, which is false if an entry is NaN.

    >>> bool(are_positive_definite(jnp.array([[[1.0, 2.0], [2.0, 1.0]]])))
    False
    """
    pivots = []
    # From 64 rows on, OpenBLAS starts threads for each matrix, which on a busy CPU takes tens of
    # times as long. So the first rows are eliminated here.
    while matrices.shape[-1] > _MOST_UNTHREADED_ROWS:
        pivot, row = matrices[:, :1, :1], matrices[:, :1, 1:]
        matrices = matrices[:, 1:, 1:] - row.conj().mT * (row / pivot)
        pivots.append(pivot.ravel())
    # A factorization that fails is NaN from the place of the failure to its last pivot.
    pivots.append(lax.linalg.cholesky(matrices, symmetrize_input=False)[:, -1, -1])
    return jnp.all(jnp.concatenate(pivots).real > 0)


def jit_without_tuning(
    function: Callable[..., Result], *, optimize: bool = True, **settings: Any
) -> Callable[..., Result]:
    """`jax.jit` for a function that is called so seldom that compiling is its main cost.

    On a GPU, tuning each matrix product takes most of a first call, and saves a tenth of later
    ones. On a CPU, jax 0.10's older code generator needs about 40% less time, for code as fast.
    JAX lets only the outermost `jit` choose these, so traced calls get a plain `jit`.

    Args:
        function: The function to compile.
        optimize: If false, a CPU compiles it in a quarter of the time, and runs it up to several
            times as slowly. That suits a function that runs once, or has little arithmetic.
        **settings: Passed to `jax.jit`, such as `static_argnums`.

    Returns:
        The compiled function.
    """
    plain = jax.jit(function, **settings)

    @functools.cache  # Asking for the backend starts it, which must not happen at import.
    def untuned() -> Callable[..., Result]:
        return jax.jit(function, compiler_options=_quick_compiler_options(optimize), **settings)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        compiled = plain if _is_traced((arguments, keywords)) else untuned()
        return compiled(*arguments, **keywords)

    return call


def _quick_compiler_options(optimize: bool) -> dict[str, Any]:
    if jax.default_backend() == "gpu":
        return {"xla_gpu_enable_triton_gemm": False}
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    if jax.default_backend() == "cpu" and not optimize:
        options["xla_backend_optimization_level"] = 0
    return options


def _is_traced(arguments: object) -> bool:
    # Under an outer jit even constants are traced once they are put on a device.
    leaves = (*jax.tree.leaves(arguments), jax.device_put(np.float32(0)))
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def without_callers_mesh() -> contextlib.AbstractContextManager[None]:
    """Sets aside a mesh that the caller has set with `jax.set_mesh`, for code that has its own."""
    if jax.sharding.get_abstract_mesh().empty:
        # Setting no mesh where there is none would still make every jitted function compile again.
        return contextlib.nullcontext()
    return jax.set_mesh(None)


def batch_entries() -> int:
    """How many input entries one device should get in a batch, for a pass over a data set.

    A CPU is fastest when a batch stays in its cache. An accelerator needs more to be kept busy.
    """
    return _CPU_BATCH_ENTRIES if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_ENTRIES


def step_compiler_options(mesh: Mesh) -> dict[str, str]:
    """The `compiler_options` for a training step on this mesh.

    On one GPU, they let the monitor's many small kernels run beside the step's own. Capturing
    convolutions in the same CUDA graph is faster still, but fails with some of cuDNN's algorithms.
    """
    if mesh.size == 1 and mesh.local_devices[0].platform == "gpu":
        return {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    return {}


def convolves_slowly_in_loops(mesh: Mesh) -> bool:
    """Whether a convolution's gradient is far slower inside `scan` or `while_loop` on this mesh.

    On a CPU it takes tens of times as long there, so such a step should be called from the host.
    """
    return mesh.local_devices[0].platform == "cpu"
