"""A regular package, or the one of this name that pgx installs would hide it."""
