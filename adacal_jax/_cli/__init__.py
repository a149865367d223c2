"""What the commands share: flags, and the set-up of their process."""
