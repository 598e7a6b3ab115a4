"""What is resident beside a step: variables, batches and the input pipeline."""
