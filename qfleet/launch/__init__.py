"""Where the roles run. A launcher places them and hands them handles, and no more."""
