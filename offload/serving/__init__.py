"""OpenAI's protocol over a batch: as a server, and for a file of prompts."""
