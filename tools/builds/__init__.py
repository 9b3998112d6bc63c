"""The parts of `compare_builds` and `race_builds`."""
