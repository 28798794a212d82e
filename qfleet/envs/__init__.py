"""Environments: every kind is read into a `Spec`, and stepped in one batched form.

`inspection.inspect` is the way in. Nothing here imports JAX unless the environment is written in
it, since worker processes import this package too.
"""
