"""What a policy is worth, judged from a log alone."""
