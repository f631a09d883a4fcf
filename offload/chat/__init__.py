"""Turns messages into tokens and tokens into replies, in the same way for every command."""
