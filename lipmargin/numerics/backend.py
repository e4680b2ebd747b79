"""All that depends on the kind of device, or on jax's version.

Inside a computation, `by_platform` picks a form when the computation is lowered. So the right form
runs wherever the arrays live, and an export for another platform holds that platform's form. The
other functions answer questions that the host must settle before anything is traced.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import Mesh

Result = TypeVar("Result")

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
    return lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)


def jit_without_tuning(function: Callable[..., Result], **settings: Any) -> Callable[..., Result]:
    """`jax.jit` for a function that is called only a few times.

    On a GPU, tuning each matrix product takes most of a first call, and saves a tenth of later
    ones. JAX lets only the outermost `jit` turn that off, so traced calls get a plain `jit`.

    Args:
        function: The function to compile.
        **settings: Passed to `jax.jit`, such as `static_argnums`.

    Returns:
        The compiled function.
    """
    plain = jax.jit(function, **settings)
    untuned = jax.jit(function, compiler_options={"xla_gpu_enable_triton_gemm": False}, **settings)

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:
        if jax.default_backend() != "gpu":
            return plain(*arguments)
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
        return plain(*arguments) if traced else untuned(*arguments)

    return call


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
