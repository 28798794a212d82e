"""Programs that the manual shows. A package, since Acme installs another of this name."""
