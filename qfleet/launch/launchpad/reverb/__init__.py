"""Reverb as a replay table: its server, a client that speaks its wire format, and shards."""
