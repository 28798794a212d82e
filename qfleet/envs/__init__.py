"""Turns Gymnasium and dm-env environments into one batched form."""
