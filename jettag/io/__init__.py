"""Tables in files, in and out, and expressions on their columns. Nothing here knows physics."""
