"""What people read and watch: progress, plots and video."""
