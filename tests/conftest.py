"""Every test sees four CPU devices, so that sharded code is really sharded."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
