"""Episodes in files: reading and recording them, and learning from them."""
