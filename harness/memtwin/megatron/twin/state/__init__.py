"""What a rank keeps between steps: weights, gradient buffers and optimizer state."""
