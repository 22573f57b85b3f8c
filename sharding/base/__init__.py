"""What every other layer uses: errors, torch's private hooks, streams and the jagged containers."""
