"""What stays in memory beside a plan: weights, optimizer state and batches."""
