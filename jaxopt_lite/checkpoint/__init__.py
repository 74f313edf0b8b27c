"""Reading, restoring and importing optimizer state."""
