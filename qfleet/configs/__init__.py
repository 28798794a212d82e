"""Makes a run's config from a preset, a file and flags. Nothing here imports JAX."""
