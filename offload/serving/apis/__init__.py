"""The APIs that the server speaks. Each turns its requests into one form, and words its replies."""
