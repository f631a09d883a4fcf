"""The prompt cache: prefixes in a folder, where they outlast the process."""
