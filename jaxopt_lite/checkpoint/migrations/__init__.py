"""Convert a state that an earlier release saved. A module's prefix is the last format that needs it."""
