"""The planner's inputs and outputs: tables, topology, profiles, placements, and their files."""
