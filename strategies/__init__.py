"""The built-in methods, one a file. Each uses the public API alone, as a user's file would."""
