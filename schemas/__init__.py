"""The contract between stages: questions, settings, the store layout and errors."""
