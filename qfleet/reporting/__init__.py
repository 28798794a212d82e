"""What people read and watch: progress, scores in words, comparisons, plots and video."""
