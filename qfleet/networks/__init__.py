"""Haiku torsos and heads. Their module names are the names in stored policies: keep them."""
