"""Where a launch starts, and what it takes from the run's last checkpoint."""
