"""Everything that reads a store. Nothing here needs the model or torch."""
