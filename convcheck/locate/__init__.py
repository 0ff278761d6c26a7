"""The third step of a command: find the culprits of each check that failed."""
