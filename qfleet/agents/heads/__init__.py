"""The heads of the built-in agents. `settings/agents.py` gives them their names."""
