"""Reading predictions, and inferring what a file's columns and labels mean. Ambiguous input raises."""
