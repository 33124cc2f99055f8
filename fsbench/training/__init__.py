"""One run: data splits, the training loop, evaluation and checkpoints."""
