"""The benchmarks of the ReLN paper and of Rath's thesis that do not involve jets."""
