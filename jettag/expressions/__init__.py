"""The expression language for cuts, features and column mappings."""
