"""What every layer shares: checks, configs, selectors, and the archive of saved state."""
