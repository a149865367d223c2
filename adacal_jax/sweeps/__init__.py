"""Many runs in one folder, and their tables."""
