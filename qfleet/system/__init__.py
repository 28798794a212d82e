"""What any program needs of its machine: signals, files, tuning and optional imports."""
