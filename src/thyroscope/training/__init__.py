"""Training tasks, the training loop, optimizers and checkpoints."""
