"""One config a result. Installed, they are `gmtr_jax.configs`."""
