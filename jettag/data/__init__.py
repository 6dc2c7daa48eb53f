"""Jets in memory, and their conversion to the tensors that a network takes."""
