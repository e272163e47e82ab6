"""The `reverie` command. Each file parses, calls the library and prints."""
