"""A run as a Launchpad program: a Reverb node, and a Courier node for each other role."""
