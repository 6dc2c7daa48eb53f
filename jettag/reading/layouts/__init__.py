"""The known file layouts, proposed from column names."""
