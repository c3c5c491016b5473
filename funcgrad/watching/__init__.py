"""What a function depends on besides its arguments, and whether that has changed."""
