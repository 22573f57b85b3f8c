"""`DistributedModelParallel` and what goes with it: set-up, resharding and the train pipeline."""
