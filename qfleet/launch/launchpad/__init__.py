"""A run as a Launchpad program: a Reverb node, and a Courier node for each other role.

`supervisor` runs in the caller's process and starts `host`, which launches `program`.
"""
