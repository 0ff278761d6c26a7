"""Worker processes: starting them, limiting their time and memory, and calling them with types checked."""
