"""The search for the fastest plan that fits, and a lower bound on its time."""
