"""Import the state of an Optax or torch.optim optimizer."""
