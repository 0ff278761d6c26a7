"""The generated half of the verdict study: seeded random graphs, with right and wrong ports of each."""
