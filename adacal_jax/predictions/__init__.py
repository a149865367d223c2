"""Predictions, and what the columns and labels of a user's file mean. What is ambiguous is refused."""
