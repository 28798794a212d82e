"""The compiled engine: acting and learning as one jitted loop on the device."""
