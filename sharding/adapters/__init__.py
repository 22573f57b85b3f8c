"""TorchRec's collections, options and plans, read as ours. They are recognised by duck typing."""
