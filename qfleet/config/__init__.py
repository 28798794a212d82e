"""Settings: how they are declared, layered, resolved and stored.

A setting is declared in `settings.py`, gets its value in `resolve.py`, and is read by its user.
Nothing here imports JAX or NumPy, so that `--help` answers at once.
"""
