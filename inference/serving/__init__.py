"""Takes a request from any protocol to the queue, and its results back."""
