"""Why two layers that belong together give different values."""
