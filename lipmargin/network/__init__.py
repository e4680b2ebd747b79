"""From a model's jaxpr to its layers, its Lipschitz constant and its spectral complexity."""
