"""Taking the models, plans and options that people bring from TorchRec, without importing it."""
